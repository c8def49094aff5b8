//! Finds calls and their literal arguments in Python source, which is never run.

use std::collections::BTreeMap;

use anyhow::Result;
use gantrain_host::error::bad_input;
use pest::Parser;
use pest::error::LineColLocation;
use py_literal::Value as Literal;

/// The literals' parser takes a multiple of the time for each level.
const MOST_BRACKETS: usize = 3;
const LONGEST_LITERAL: usize = 4096;
/// A statement may follow these and a colon on the same line.
const BARE_CLAUSES: [&str; 4] = ["else", "try", "except", "finally"];

#[derive(pest_derive::Parser)]
#[grammar_inline = r##"
source = _{ SOI ~ (blank | end | string | word | open | close | comma | equals | other)* ~ EOI }
blank = _{ " " | "\t" | "\\\n" | "#" ~ (!"\n" ~ ANY)* }
end = { "\n" | ";" }
string = @{
    ASCII_ALPHA{0, 2} ~ PUSH("\"\"\"" | "'''" | "\"" | "'") ~ ("\\" ~ ANY | !PEEK ~ ANY)* ~ POP
}
word = @{ (ALPHABETIC | ASCII_DIGIT | "_")+ }
open = { "(" | "[" | "{" }
close = { ")" | "]" | "}" }
comma = { "," }
equals = { "=" ~ !"=" }
other = @{ ("=" | "!" | "<" | ">") ~ "=" | !("\"" | "'") ~ ANY }
"##]
struct Tokens;

#[derive(Clone, Copy)]
struct Token<'s> {
    rule: Rule,
    text: &'s str,
    line: usize,
    /// How many brackets are around it. A bracket is not inside itself.
    depth: usize,
}

pub struct Script<'s> {
    tokens: Vec<Token<'s>>,
    /// Each variable's tokens, or `None` if it is assigned more than once.
    variables: BTreeMap<&'s str, Option<Vec<Token<'s>>>>,
}

pub struct Argument {
    pub keyword: Option<String>,
    pub line: usize,
    pub text: String,
    /// `None` unless it is a literal, or a variable that is only ever one.
    pub value: Option<Literal>,
}

impl<'s> Script<'s> {
    pub fn parse(text: &'s str) -> Result<Self> {
        let pairs = Tokens::parse(Rule::source, text).map_err(|error| {
            let (LineColLocation::Pos((line, _)) | LineColLocation::Span((line, _), _)) =
                error.line_col;
            bad_input!("line {line} has a quote that is not closed")
        })?;
        let mut tokens = Vec::new();
        let (mut depth, mut line, mut counted) = (0usize, 1, 0);
        for pair in pairs {
            let (rule, start) = (pair.as_rule(), pair.as_span().start());
            line += text[std::mem::replace(&mut counted, start)..start].matches('\n').count();
            depth = depth.saturating_sub((rule == Rule::close).into());
            if rule != Rule::end || depth == 0 {
                tokens.push(Token { rule, text: pair.as_str(), line, depth });
            }
            depth += usize::from(rule == Rule::open);
        }
        let mut variables = BTreeMap::new();
        for statement in tokens.split(|token| matches!(token.rule, Rule::end | Rule::EOI)) {
            let is_top = |token: &Token| token.rule == Rule::equals && token.depth == 0;
            let Some(place) = statement.iter().position(is_top) else { continue };
            let (targets, value) = (&statement[..place], &statement[place + 1..]);
            let is_plain = match targets {
                [_] => true,
                // With a type's annotation.
                [first, colon, last] => {
                    colon.text == ":"
                        && last.rule == Rule::word
                        && !BARE_CLAUSES.contains(&first.text)
                }
                _ => false,
            };
            for name in targets.iter().take(if is_plain { 1 } else { place }) {
                let known = variables.entry(name.text).and_modify(|known| *known = None);
                known.or_insert_with(|| is_plain.then(|| value.to_vec()));
            }
        }
        // Loops, parameters and `as` give a name other values too.
        let mut closer = None;
        for (place, token) in tokens.iter().enumerate() {
            let before = place.checked_sub(1).map_or("", |own| tokens[own].text);
            match (token.text, closer) {
                ("for", None) => closer = Some(("in", token.depth)),
                ("def" | "lambda", None) => closer = Some((":", token.depth)),
                (text, _) if closer == Some((text, token.depth)) => closer = None,
                (name, _) if before == "as" || (closer.is_some() && before != "=") => {
                    variables.insert(name, None);
                }
                _ => {}
            }
        }
        Ok(Self { tokens, variables })
    }

    /// The names that are called, each with its line.
    pub fn called(&self) -> impl Iterator<Item = (&str, usize)> {
        let calls = self.tokens.windows(2).filter(|pair| pair[1].text == "(");
        calls.map(|pair| (pair[0].text, pair[0].line))
    }

    /// The arguments of the one call of a class, if there is any.
    pub fn call(&self, name: &str) -> Result<Option<Vec<Argument>>> {
        let is_call = |&place: &usize| match &self.tokens[place..] {
            [own, open, ..] if own.text == name && open.text == "(" => {
                place == 0 || !["class", "def"].contains(&self.tokens[place - 1].text)
            }
            _ => false,
        };
        let places = Vec::from_iter((0..self.tokens.len()).filter(is_call).take(2));
        let place = match places[..] {
            [] => return Ok(None),
            [place] => place,
            _ => {
                let [first, second] = [0, 1].map(|own| self.tokens[places[own]].line);
                return Err(bad_input!(
                    "{name}(...) is on lines {first} and {second}; keep the one that you train with"
                ));
            }
        };
        let Token { line, depth, .. } = self.tokens[place];
        let rest = &self.tokens[place + 2..];
        let len = rest.iter().position(|token| token.depth == depth);
        let len = len.ok_or_else(|| bad_input!("line {line} has a bracket that is not closed"))?;
        let parts = rest[..len].split(|own| own.rule == Rule::comma && own.depth == depth + 1);
        let arguments = parts.filter(|tokens| !tokens.is_empty()).map(|tokens| {
            let (keyword, value) = match tokens {
                [name, equals, value @ ..] if equals.rule == Rule::equals => {
                    (Some(name.text), value)
                }
                value => (None, value),
            };
            Argument {
                keyword: keyword.map(str::to_owned),
                line: tokens[0].line,
                text: value.iter().take(20).map(|token| token.text).collect(),
                value: self.evaluate(value),
            }
        });
        Ok(Some(arguments.collect()))
    }

    fn evaluate(&self, tokens: &[Token]) -> Option<Literal> {
        let mut text = String::new();
        for token in tokens {
            let value = self.variables.get(token.text).filter(|_| token.rule == Rule::word);
            for own in value.map_or(Some(std::slice::from_ref(token)), Option::as_deref)? {
                match own.text.strip_prefix(['r', 'R']).filter(|_| own.rule == Rule::string) {
                    Some(raw) => text += &raw.replace('\\', "\\\\"),
                    None => text += own.text,
                }
                if text.len() > LONGEST_LITERAL {
                    return None;
                }
            }
        }
        (text.matches(['(', '[', '{']).count() <= MOST_BRACKETS).then(|| text.parse().ok())?
    }
}
