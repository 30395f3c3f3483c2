//! Genie, Qualcomm's runtime for language models.

use std::{
    ffi::{CString, c_char, c_void},
    path::Path,
    ptr, slice,
    sync::{Mutex, PoisonError},
};

use serde::{Deserialize, Serialize};

use crate::{
    Error, Result,
    abi::{self, Handle},
};

/// The `callback-name` by which a configuration asks for the [`Sampler`].
pub const SAMPLER: &str = "hexlift";

/// Chooses the next token from the logits.
pub type Sampler = Box<dyn FnMut(&[f32]) -> u32 + Send>;

/// Genie's callback has no room for a pointer to it.
static CHOOSE: Mutex<Option<Sampler>> = Mutex::new(None);

type OnTokens = unsafe extern "C" fn(*const u32, u32, i32, *mut c_void);
type OnLogits = unsafe extern "C" fn(u32, *const f32, u32, *mut i32);

/// `libGenie.so`.
#[derive(Clone, Copy)]
pub struct Genie(&'static libloading::Library);

/// A loaded model. It is not freed: give it a process of its own.
pub struct Dialog {
    genie: Genie,
    handle: Handle,
    is_fresh: bool,
}

/// What a [`Dialog`] is asked.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Query {
    /// The tokens to read.
    pub prompt: Vec<u32>,
    /// The most tokens to generate. With lookahead, Genie goes on regardless.
    pub max_tokens: u32,
    /// Whether the queries and answers before it are kept. Genie then ends the last answer with its first EOS token.
    pub continues: bool,
}

/// Calls one of Genie's functions, which has these parameters. A positive status is a warning.
macro_rules! call {
    ($genie:expr, $name:literal, $($argument:expr => $ty:ty),*) => {
        match $genie.0.get::<unsafe extern "C" fn($($ty),*) -> i32>($name)?($($argument),*) {
            status @ ..0 => Err(Error::Genie { call: $name, status }),
            status => Ok(status),
        }
    };
}

impl Genie {
    /// Loads it from a folder of Qualcomm's libraries.
    pub fn open(folder: &Path) -> Result<Self> {
        // Genie asks for these by name alone, and then gets the ones that are loaded.
        for name in ["libQnnSystem.so", "libQnnHtp.so", "libQnnHtpNetRunExtensions.so"] {
            abi::load(&folder.join(name))?;
        }
        let library = abi::load(&folder.join("libGenie.so"))?;
        Ok(Self(Box::leak(Box::new(library))))
    }

    /// Sets the one sampler of this process.
    pub fn set_sampler(self, sampler: Sampler) -> Result<()> {
        *CHOOSE.lock().unwrap_or_else(PoisonError::into_inner) = Some(sampler);
        let name = CString::new(SAMPLER)?;
        // SAFETY: the name is copied, and the callback has the type that Genie calls.
        unsafe { call!(self, "GenieSampler_registerCallback", name.as_ptr() => *const c_char, on_logits => OnLogits) }
            .map(drop)
    }

    /// Loads the model that a configuration describes. The paths in that are taken from the current folder.
    pub fn dialog(self, config: &str) -> Result<Dialog> {
        const ERRORS_ONLY: i32 = 1;
        let text = CString::new(config)?;
        let [mut config, mut log, mut handle] = [ptr::null_mut(); 3];
        let none = ptr::null_mut();
        // SAFETY: each call gets handles made by the calls before it, and a place for the new one.
        unsafe {
            call!(self, "GenieDialogConfig_createFromJson", text.as_ptr() => *const c_char, &mut config => *mut Handle)?;
            call!(self, "GenieLog_create", none => Handle, none => Handle, ERRORS_ONLY => i32, &mut log => *mut Handle)?;
            call!(self, "GenieDialogConfig_bindLogger", config => Handle, log => Handle)?;
            call!(self, "GenieDialog_create", config => Handle, &mut handle => *mut Handle)?;
        }
        Ok(Dialog {
            genie: self,
            handle,
            is_fresh: true,
        })
    }
}

impl Dialog {
    /// Continues a prompt, and hands over each token as it comes. Returns whether the context ran out.
    pub fn answer(&mut self, query: &Query, mut on_token: &mut (dyn FnMut(u32) + Send)) -> Result<bool> {
        const CONTEXT_EXCEEDED: i32 = 4;
        const WHOLE_PROMPT: i32 = 0;
        let Self {
            genie,
            handle,
            is_fresh,
        } = *self;
        let Query {
            prompt,
            max_tokens,
            continues,
        } = query;
        self.is_fresh = false;
        // SAFETY: the handle is live, and the prompt and the closure outlive the query, which returns when it is done.
        unsafe {
            if !continues && !is_fresh {
                call!(genie, "GenieDialog_reset", handle => Handle)?;
            }
            call!(genie, "GenieDialog_setMaxNumTokens", handle => Handle, *max_tokens => u32)?;
            call!(
                genie,
                "GenieDialog_tokenQuery",
                handle => Handle,
                prompt.as_ptr() => *const u32,
                prompt.len() as u32 => u32,
                WHOLE_PROMPT => i32,
                on_tokens => OnTokens,
                (&raw mut on_token).cast() => *mut c_void
            )
            .map(|status| status == CONTEXT_EXCEEDED)
        }
    }
}

unsafe extern "C" fn on_tokens(tokens: *const u32, count: u32, _sentence: i32, closure: *mut c_void) {
    if count > 0 && !tokens.is_null() {
        // SAFETY: Genie passes that many tokens, and the pointer that `answer` gave it.
        let (tokens, on_token) = unsafe {
            (
                slice::from_raw_parts(tokens, count as usize),
                &mut *closure.cast::<&mut (dyn FnMut(u32) + Send)>(),
            )
        };
        tokens.iter().for_each(|&token| on_token(token));
    }
}

unsafe extern "C" fn on_logits(bytes: u32, logits: *const f32, _wanted: u32, chosen: *mut i32) {
    if let Some(choose) = &mut *CHOOSE.lock().unwrap_or_else(PoisonError::into_inner) {
        // SAFETY: Genie passes that many bytes of floats, and room for a token.
        unsafe { *chosen = choose(slice::from_raw_parts(logits, bytes as usize / size_of::<f32>())) as i32 };
    }
}
