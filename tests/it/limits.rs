//! The limits on memory and work.
