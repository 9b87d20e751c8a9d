//! What the `actor` program does with a message, by its tag. It drops those with other tags.

/// Sends the message back.
pub const ECHO: u64 = 1;
/// Answers with the keys of a shared and of a foreign region, end to end.
pub const KEYS: u64 = 2;
/// Forks. The child reports what its calls return, and lives until its input closes.
pub const FORK: u64 = 3;
/// Reads the region whose key it is sent, and answers.
pub const READ: u64 = 4;
/// Writes ones to the region whose key it is sent, again and again, and answers once that fails.
pub const SCRIBBLE: u64 = 5;
/// Answers with how many messages it has dropped.
pub const DROPPED: u64 = 6;
/// The length of each region.
pub const REGION_LEN: usize = 1 << 20;
