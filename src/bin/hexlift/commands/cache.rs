//! `cache` and its subcommands.

use std::env;

use hexlift::{Code, Error, Result, Session};

use super::{Report, to_json};
use crate::{
    args::{CacheCommand, parse_bytes},
    render::{count, size},
};

/// The most bytes that the cache may hold.
pub fn limit() -> Result<u64> {
    const DEFAULT: u64 = 5_000_000_000;
    match env::var_os("HEXLIFT_CACHE_SIZE")
        .unwrap_or_default()
        .to_string_lossy()
        .trim()
    {
        "" => Ok(DEFAULT),
        "0" => Ok(0),
        text => parse_bytes(text).map_err(|fix| {
            Error::bad_input(
                Code::Usage,
                format!("HEXLIFT_CACHE_SIZE is `{text}`"),
                format!("Set it to 0, or {fix}."),
            )
        }),
    }
}

pub fn run(session: &Session, command: &CacheCommand) -> Result<Report> {
    let (usage, verb, bound) = match command {
        CacheCommand::Show => (
            session.cache_usage()?,
            "holds",
            format!(", of at most {}", size(limit()?)),
        ),
        CacheCommand::Clear => (session.clear_cache()?, "is cleared of", String::new()),
    };
    let text = format!(
        "{} {verb} {}: {}{bound}\n",
        usage.path.display(),
        count(usage.entries, "result"),
        size(usage.bytes)
    );
    Ok(Report::new(text, to_json(&usage)?))
}
