//! `llm`: builds bundles for Genie, Qualcomm's runtime for language models, and talks to them.

mod build;
mod chat;
mod dialog;
mod forecast;
mod options;
mod outline;
mod resident;
mod source;
mod speed;
mod verify;
mod workspace;

pub(crate) use self::{build::build_llm, chat::chat};
pub use self::{
    chat::{Answer, Chat, ChatOptions},
    forecast::Forecast,
    options::{BuiltBundle, LlmOptions},
    speed::{DecodeForecast, GraphTime},
    verify::{GenieCheck, LlmVerification, SimulationCheck},
};
