//! In a worker: keeps a bundle loaded in Genie, and answers each query.

use std::{env, path::Path, sync::mpsc};

use hexlift_qnn::Genie;

use super::{
    protocol::{Answered, Reply, Stage},
    serve::{Channel, Outcome},
};

pub(super) fn serve(channel: &mut Channel, libraries: &Path, folder: &Path, config: &str, forced: Vec<u32>) -> Outcome {
    let genie = Genie::open(libraries)?;
    let (sender, logits) = mpsc::channel();
    if !forced.is_empty() {
        let mut forced = forced.into_iter();
        genie.set_sampler(Box::new(move |logits| {
            sender.send(logits.to_vec()).ok().and(forced.next()).unwrap_or(0)
        }))?;
    }
    channel.reach(Stage::LoadBundle)?;
    env::set_current_dir(folder)?;
    let mut dialog = genie.dialog(config)?;
    channel.reach(Stage::Generate)?;
    loop {
        let query = channel.read()?;
        // Without a parent to hear of a token, this process is being killed.
        let context_ran_out = dialog.answer(&query, &mut |token| drop(channel.reply(&Reply::Token(token))))?;
        channel.reply(&Reply::Answered(Answered {
            logits: logits.try_iter().collect(),
            context_ran_out,
        }))?;
    }
}
