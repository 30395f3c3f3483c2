//! In a worker: runs a model on the CPU with LiteRT.

use std::path::Path;

use hexlift_litert::LiteRt;
use hexlift_tensor::{DType, Tensor};

use super::{
    protocol::{Reply, Stage},
    serve::{Channel, Outcome},
};

pub(super) fn serve(channel: &mut Channel, library: &Path, model: &Path, outputs: &[DType]) -> Outcome {
    let litert = LiteRt::open(library)?;
    channel.reach(Stage::LoadLiteRt)?;
    let mut interpreter = litert.load(model)?;
    channel.reach(Stage::RunLiteRt)?;
    loop {
        let results = interpreter.run(&channel.read::<Vec<Tensor>>()?, outputs)?;
        let unnamed = results.into_iter().map(|tensor| (String::new(), tensor));
        channel.reply(&Reply::Tensors(unnamed.collect()))?;
    }
}
