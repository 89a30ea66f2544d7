//! The error that reaches a user: what failed, then what to try.

use std::fmt::{self, Display};

use serde::{Deserialize, Serialize};

pub type Result<T, E = Error> = std::result::Result<T, E>;

/// What code may decide by. A message is only for people.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum ErrorKind {
    /// The flags or the arguments are at fault.
    Usage,
    /// Nothing was done, because the user has to agree first. The message says what is at stake.
    NeedsConsent,
    /// It is known not to exist. A look that failed is never this.
    NotFound,
    /// No answer came, so nothing is known.
    Unreachable,
    /// Nothing was done, because of something that passes by itself.
    Busy,
    /// The credentials or the rights are lacking.
    Denied,
    /// Something that we stored can't be understood.
    Damaged,
    /// A peer or a file is from a release that this one can't work with.
    Incompatible,
    /// By SIGINT.
    Interrupted,
    /// By SIGTERM.
    Terminated,
    #[default]
    #[serde(other)]
    Other,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Error {
    #[serde(default)]
    pub kind: ErrorKind,
    pub message: String,
    pub hint: Option<String>,
}

impl Error {
    pub fn new(message: impl Into<String>) -> Self {
        Self::of(ErrorKind::Other, message)
    }

    pub fn of(kind: ErrorKind, message: impl Into<String>) -> Self {
        Self { kind, message: message.into(), hint: None }
    }

    pub fn usage(message: impl Into<String>) -> Self {
        Self::of(ErrorKind::Usage, message)
    }

    pub fn with_kind(self, kind: ErrorKind) -> Self {
        Self { kind, ..self }
    }

    /// Sets the next step for the user.
    pub fn hint(self, hint: impl Into<String>) -> Self {
        Self { hint: Some(hint.into()), ..self }
    }

    /// Adds a next step after the one that it has.
    pub fn also_hint(self, more: impl Display) -> Self {
        let hint = self.hint.as_ref().map_or_else(|| more.to_string(), |hint| format!("{hint}; {more}"));
        self.hint(hint)
    }

    /// Puts what was being attempted in front of the message, and keeps the kind and the hint.
    pub fn during(self, attempt: impl Display) -> Self {
        Self { message: format!("{attempt}: {}", self.message), ..self }
    }

    pub fn exit_code(&self) -> u8 {
        match self.kind {
            ErrorKind::Usage | ErrorKind::NeedsConsent => 2,
            ErrorKind::Interrupted => 130,
            ErrorKind::Terminated => 143,
            _ => 1,
        }
    }
}

impl Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)?;
        self.hint.iter().try_for_each(|hint| write!(f, "\nhint: {hint}"))
    }
}

impl std::error::Error for Error {}

/// Puts what was being attempted in front of a library's error. For one of ours, see [`Error::during`].
pub trait Context<T> {
    fn context(self, attempt: impl Display) -> Result<T>;
}

impl<T, E: Display> Context<T> for Result<T, E> {
    fn context(self, attempt: impl Display) -> Result<T> {
        self.map_err(|cause| Error::new(format!("{attempt}: {cause}")))
    }
}
