//! Puts one query to Genie, and prints each token as it comes.

use std::io::{self, Write};

use hexlift_qnn::Genie;

use crate::{Arguments, Result, TOKEN_MARK};

/// Returns whether the context ran out.
pub(crate) fn run(arguments: &Arguments, max_tokens: u32) -> Result<bool> {
    let prompt = io::read_to_string(io::stdin())?
        .split_whitespace()
        .map(str::parse)
        .collect::<Result<Vec<_>, _>>()?;
    let config = fs_err::read_to_string(&arguments.context)?;
    let mut dialog = Genie::open(arguments.libs.as_ref())?.dialog(config.trim_start_matches('\u{feff}'))?;
    // Genie prints too, and need not have ended its line.
    Ok(dialog.answer(&prompt, max_tokens, &mut |token| {
        drop(writeln!(io::stdout(), "\n{TOKEN_MARK}{token}"))
    })?)
}
