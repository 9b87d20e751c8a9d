//! Why an operation failed, in the form that crosses rings and networks.

/// The cause of a failure. The numbers are part of the shared layout and of the wire protocol.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u8)]
pub enum Fault {
    /// The peer has no region with that id.
    BadKey = 1,
    /// The access leaves the region.
    OutOfBounds = 2,
    /// The region's rights forbid the access.
    Denied = 3,
    /// An atomic's address is not a multiple of 8.
    Misaligned = 4,
    /// The operation was cancelled.
    Cancelled = 5,
    /// The peer or its engine is gone.
    PeerLost = 6,
    /// The NIC or the network failed.
    Transport = 7,
    /// This path cannot do that.
    Unsupported = 8,
    /// Foreign memory could not be read or written.
    Inaccessible = 9,
}

impl Fault {
    /// The fault with that number; a number from a later release reads as [`Fault::Transport`].
    pub fn from_code(code: u8) -> Self {
        use Fault::*;
        [
            BadKey,
            OutOfBounds,
            Denied,
            Misaligned,
            Cancelled,
            PeerLost,
            Unsupported,
            Inaccessible,
        ]
        .into_iter()
        .find(|fault| *fault as u8 == code)
        .unwrap_or(Transport)
    }

    /// This fault, for work that had no effect.
    pub fn not_started(self) -> Failure {
        Failure {
            fault: self,
            started: false,
            detail: "",
        }
    }

    /// This fault, for work that may have had some or all of its effect.
    pub fn outcome_unknown(self) -> Failure {
        Failure {
            fault: self,
            started: true,
            detail: "",
        }
    }
}

/// A failed operation.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Failure {
    /// The cause.
    pub fault: Fault,
    /// Whether the work may have had an effect.
    pub started: bool,
    /// More for the user to read, such as a completion's syndrome; may be empty.
    pub detail: &'static str,
}
