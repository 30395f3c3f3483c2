//! In a worker: puts one query to Genie.

use std::{env, path::Path, sync::mpsc};

use hexlift_qnn::Genie;

use super::{
    protocol::{Answered, Query, Reply, Stage},
    serve::{Channel, Outcome},
};

pub(super) fn serve(channel: &mut Channel, libraries: &Path, folder: &Path, config: &str, query: Query) -> Outcome {
    let genie = Genie::open(libraries)?;
    let (sender, logits) = mpsc::channel();
    if !query.forced.is_empty() {
        let mut forced = query.forced.into_iter();
        genie.set_sampler(Box::new(move |logits| {
            sender.send(logits.to_vec()).ok().and(forced.next()).unwrap_or(0)
        }))?;
    }
    channel.reach(Stage::LoadBundle)?;
    env::set_current_dir(folder)?;
    let mut dialog = genie.dialog(config)?;
    channel.reach(Stage::Generate)?;
    // Without a parent to hear of a token, this process is being killed.
    let context_ran_out = dialog.answer(&query.prompt, query.max_tokens, &mut |token| {
        drop(channel.reply(&Reply::Token(token)))
    })?;
    channel.reply(&Reply::Answered(Answered {
        logits: logits.try_iter().collect(),
        context_ran_out,
    }))
}
