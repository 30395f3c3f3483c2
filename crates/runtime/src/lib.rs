//! Loads a compiled artifact and runs it.
