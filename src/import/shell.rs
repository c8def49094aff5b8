//! Training commands as people paste them: from shell scripts, batch files and web pages.

use std::path::Path;

use anyhow::Result;
use gantrain_host::error::bad_input;

/// Undoes what web pages and word processors do to code. What is between quotes stays as it is.
pub fn plain_text(text: &str) -> String {
    let mut plain = String::with_capacity(text.len());
    for (letter, is_quoted) in with_quoting(text) {
        let starts_word = plain.is_empty() || plain.ends_with(char::is_whitespace);
        match letter {
            _ if is_quoted => plain.push(letter),
            '\u{a0}' | '\u{2000}'..='\u{200a}' | '\u{202f}' | '\u{3000}' => plain.push(' '),
            '\u{200b}' | '\u{feff}' => {}
            '–' | '—' if starts_word => plain.push_str("--"),
            _ => plain.push(letter),
        }
    }
    plain
}

/// Each letter, and whether it is between the quotes of its line. Those quotes become straight ones.
fn with_quoting(text: &str) -> impl Iterator<Item = (char, bool)> {
    text.chars().scan(None, |open: &mut Option<char>, letter| {
        let straight = match (letter, *open) {
            ('“', None) | ('”', None | Some('“' | '”')) => '"',
            ('‘', None) | ('’', Some('‘')) => '\'',
            _ => letter,
        };
        let closes = letter == '\n' || straight != letter || *open == Some(letter);
        match *open {
            Some(_) if closes => *open = None,
            Some(_) => return Some((letter, true)),
            None => *open = ['"', '\''].contains(&straight).then_some(letter),
        }
        Some((straight, false))
    })
}

/// A script's lines, without comments, and joined where they continue one another.
fn whole_lines(text: &str) -> Vec<String> {
    let is_comment = |line: &str| {
        let line = line.trim_start_matches('@').to_lowercase();
        ["#", "::", "rem ", "echo "].iter().any(|start| line.starts_with(start))
            && !line.contains("&&")
            || line.starts_with('#')
    };
    let (mut lines, mut goes_on) = (Vec::<String>::new(), false);
    for line in text.lines().map(str::trim) {
        if line.is_empty() || is_comment(line) {
            goes_on = false;
            continue;
        }
        // The shell, cmd and PowerShell each continue a line in their own way.
        let start = ["\\", "^", " `"].iter().find_map(|mark| line.strip_suffix(mark));
        let own = start.unwrap_or(line);
        // No command starts with an option, so pasting has lost that line's mark.
        match lines.last_mut().filter(|_| goes_on || line.starts_with("--")) {
            Some(last) => last.extend(["\n", own]),
            None => lines.push(own.to_owned()),
        }
        goes_on = start.is_some();
    }
    lines
}

/// The words of the one training command in a script. `is_batch` says that it is for Windows' `cmd`.
pub fn command(text: &str, is_batch: bool) -> Result<Vec<String>> {
    let mut commands = Vec::new();
    for line in whole_lines(&if is_batch { text.replace('\\', "/") } else { text.to_owned() }) {
        if !(line.contains("--dataroot") || line.contains(".py")) {
            continue;
        }
        let spaced = String::from_iter(with_quoting(&line).map(|own| match own {
            (';', false) => " ; ".to_owned(),
            (letter, _) => letter.to_string(),
        }));
        let line = shlex::split(&keeping_backslashes(&spaced))
            .ok_or_else(|| bad_input!("the command has a quote that is not closed"))?;
        let parts = line.split(|word| ["&&", "||", ";"].contains(&word.as_str()));
        commands.extend(parts.filter(|words| !tests_only(words)).map(<[_]>::to_vec));
    }
    let names_settings = |words: &Vec<String>| {
        let is_option = |word: &String| {
            ["--dataroot", "--conf", "--data="].iter().any(|own| word.starts_with(own))
                || word == "--data"
        };
        words.iter().any(is_option)
    };
    match commands.iter().any(names_settings) {
        true => commands.retain(names_settings),
        false => commands.retain(|words| words.iter().any(|word| word.ends_with(".py"))),
    }
    match (commands.pop(), commands.is_empty()) {
        (Some(command), true) => Ok(command),
        (None, _) => Err(bad_input!(
            "there is no training command with --dataroot in it; give one such as `python train.py --dataroot ./datasets/maps`"
        )),
        _ => Err(bad_input!("it has several training commands; import one at a time")),
    }
}

/// A backslash before a letter separates the parts of a Windows path, which a shell would join.
fn keeping_backslashes(line: &str) -> String {
    let next = line.chars().skip(1).chain([' ']);
    let is_name = |next: char| next.is_alphanumeric() || "._-".contains(next);
    line.chars()
        .zip(next)
        .map(|(own, next)| if own == '\\' && is_name(next) { '/' } else { own })
        .collect()
}

pub fn tests_only(words: &[String]) -> bool {
    words.iter().any(|word| Path::new(&word.replace('\\', "/")).ends_with("test.py"))
}

/// A command, split at its script.
pub struct Launch<'w> {
    launcher: &'w [String],
    pub script: Option<&'w str>,
    /// The script's own words, up to any pipe or redirection.
    pub arguments: &'w [String],
}

impl<'w> Launch<'w> {
    pub fn of(words: &'w [String]) -> Self {
        let script = words.iter().position(|word| word.ends_with(".py"));
        let first_option = words.iter().position(|word| word.starts_with("--"));
        let start = script.map_or(first_option.unwrap_or(words.len()), |script| script + 1);
        let is_shells = |word: &&String| {
            word.trim_start_matches(['1', '2']).starts_with(['|', '>', '<', '&', ';'])
        };
        let len = words[start..].iter().take_while(|word| !is_shells(word)).count();
        Self {
            launcher: &words[..start],
            script: script.map(|script| words[script].as_str()),
            arguments: &words[start..start + len],
        }
    }

    /// How many processes the launcher starts, or `None` if that depends on the machine.
    pub fn processes(&self) -> Option<u64> {
        let has = |name: &str| self.launcher.iter().any(|word| word.contains(name));
        let count = |name: &str| value_of(self.launcher, name).map(|text| text.parse::<u64>().ok());
        let total = if has("torchrun") || has("torch.distributed") {
            let each = count("--nproc_per_node").or(count("--nproc")).unwrap_or(Some(1))?;
            each.checked_mul(count("--nnodes").unwrap_or(Some(1))?)?
        } else if has("accelerate") && has("launch") {
            count("--num_processes")??
        } else if ["mpirun", "mpiexec", "horovodrun", "deepspeed"].into_iter().any(has) {
            // Whether a script makes anything of these is not in the command.
            return None;
        } else if has("srun") && ["-n", "--ntasks"].iter().any(|own| count(own).flatten() > Some(1))
        {
            return None;
        } else {
            1
        };
        Some(total).filter(|total| (1..=1 << 16).contains(total))
    }
}

/// The value of an option, whether its name has dashes or underscores.
pub fn value_of<'w>(words: &'w [String], name: &str) -> Option<&'w str> {
    words.iter().enumerate().rev().find_map(|(place, word)| {
        let (own, attached) = word.split_once('=').map_or((&**word, None), |(a, b)| (a, Some(b)));
        (own.replace('_', "-") == name.replace('_', "-"))
            .then(|| attached.or(words.get(place + 1).map(String::as_str)))?
    })
}
