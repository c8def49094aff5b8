//! What opening a device found out about it.

/// One line of `gantrain doctor`. One with a fix is also a warning at the start of a run.
#[derive(Clone, Debug)]
pub struct Finding {
    pub subject: &'static str,
    pub state: String,
    pub fix: Option<String>,
    /// Text for a bug report, too long for a terminal.
    pub details: Option<String>,
}

impl Finding {
    pub fn sound(subject: &'static str, state: String) -> Self {
        Self { subject, state, fix: None, details: None }
    }

    pub fn faulty(subject: &'static str, state: &str, fix: &str) -> Self {
        Self { fix: Some(fix.to_owned()), ..Self::sound(subject, state.to_owned()) }
    }
}
