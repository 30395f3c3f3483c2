//! A LoRA adapter as PEFT saves it. It is merged into each row of the weights as that is read.

use std::{
    collections::BTreeMap,
    path::{Path, PathBuf},
};

use hexlift_diag::{Code, Error, Result};
use hexlift_tensor::{Tensor, TensorType};
use ndarray::{Array2, ArrayViewMut2, linalg::general_mat_mul};
use regex::Regex;
use serde::Deserialize;
use serde_json::{Map, Value};

use super::{Checkpoint, Storage};
use crate::{
    files::{read_json, unreadable},
    text::TOKENIZER,
};

pub(crate) const ADAPTER_CONFIG: &str = "adapter_config.json";
const ADAPTER_WEIGHTS: &str = "adapter_model.safetensors";
/// What PEFT puts before the model's own names.
const PREFIX: &str = "base_model.model.";
/// Settings that only matter in training, or whose effect is plain from the tensors that were saved.
const HARMLESS: [&str; 14] = [
    "auto_mapping",
    "bias",
    "ensure_weight_tying",
    "eva_config",
    "inference_mode",
    "layers_pattern",
    "lora_dropout",
    "megatron_core",
    "modules_to_save",
    "peft_version",
    "qalora_group_size",
    "revision",
    "runtime_config",
    "task_type",
];

/// The contents of `adapter_config.json`.
#[derive(Deserialize)]
struct Settings {
    r: usize,
    lora_alpha: f32,
    base_model_name_or_path: Option<String>,
    use_rslora: Option<bool>,
    use_dora: Option<bool>,
    rank_pattern: Option<Map<String, Value>>,
    alpha_pattern: Option<Map<String, Value>>,
    #[serde(default)]
    target_modules: Value,
    #[serde(default)]
    exclude_modules: Value,
    #[serde(default)]
    layers_to_transform: Value,
    #[serde(flatten)]
    others: Map<String, Value>,
}

/// The names of the factors of a layer's update, which is scale * B A.
struct Update {
    a: String,
    b: String,
    scale: f32,
    /// An embedding's factors make up the transpose of its update.
    is_transposed: bool,
    /// With DoRA, the length that each row has after the update.
    magnitudes: Option<String>,
}

/// A LoRA adapter, in the folder that PEFT saved.
pub struct Adapter {
    folder: PathBuf,
    settings: Settings,
    tensors: Checkpoint,
    /// By the name of the model's tensor.
    updates: BTreeMap<String, Update>,
    /// The tensors that the adapter holds whole, by the model's name for them.
    replacements: BTreeMap<String, String>,
}

fn mismatch(why: String) -> Error {
    Error::bad_input(
        Code::AdapterMismatch,
        format!("the adapter does not fit the model: {why}"),
        format!("Pass the model that it was trained on, which is `base_model_name_or_path` in its {ADAPTER_CONFIG}."),
    )
}

fn unsupported(why: String) -> Error {
    let fix = "Merge it with PEFT's `merge_and_unload`, save the model, and build that.";
    Error::refused(Code::LlmUnsupported, why, fix)
}

impl Settings {
    fn load(path: &Path) -> Result<Self> {
        let json = read_json(path)?;
        let not_implemented = |key: &str, value: &Value| {
            unsupported(format!(
                "{ADAPTER_CONFIG} sets `{key}` to {value}, which hexlift does not implement"
            ))
        };
        if let Some(kind) = json.get("peft_type").filter(|kind| *kind != "LORA") {
            return Err(not_implemented("peft_type", kind));
        }
        let invalid = |error| {
            unreadable(
                path,
                &format!("is not valid: {error}"),
                "Use the file as PEFT saved it.",
            )
        };
        let settings: Self = serde_json::from_value(json.into()).map_err(invalid)?;
        for (key, value) in &settings.others {
            let is_known = match key.as_str() {
                "peft_type" => true,
                // The other ways to begin, such as PiSSA, also change the model's own weights.
                "init_lora_weights" => matches!(value.as_str(), None | Some("gaussian" | "eva" | "orthogonal")),
                key => HARMLESS.contains(&key),
            };
            if !is_known && !is_off(value) {
                return Err(not_implemented(key, value));
            }
        }
        Ok(settings)
    }

    /// The rank of a layer's update, and the factor on it.
    fn rank_and_scale(&self, layer: &str) -> Result<(usize, f32)> {
        let rank = for_layer(self.rank_pattern.as_ref(), layer)?.map_or(self.r, |rank| rank as usize);
        let alpha = for_layer(self.alpha_pattern.as_ref(), layer)?.map_or(self.lora_alpha, |alpha| alpha as f32);
        let divisor = match self.use_rslora {
            Some(true) => (rank as f32).sqrt(),
            _ => rank as f32,
        };
        Ok((rank, alpha / divisor))
    }

    /// Whether a plain list of names says that a layer has an update.
    fn surely_targets(&self, layer: &str) -> bool {
        let mut names = self.target_modules.as_array().into_iter().flatten();
        let is_named = names.any(|name| name.as_str().is_some_and(|name| layer.ends_with(&format!(".{name}"))));
        is_named && is_off(&self.exclude_modules) && is_off(&self.layers_to_transform)
    }
}

fn is_off(value: &Value) -> bool {
    match value {
        Value::Null | Value::Bool(false) => true,
        Value::Array(items) => items.is_empty(),
        Value::Object(fields) => fields.is_empty(),
        _ => false,
    }
}

/// The number of the first pattern that matches the end of a layer's name.
fn for_layer(patterns: Option<&Map<String, Value>>, layer: &str) -> Result<Option<f64>> {
    for (pattern, number) in patterns.into_iter().flatten() {
        let (Ok(regex), Some(number)) = (Regex::new(&format!(r"^(.*\.)?({pattern})$")), number.as_f64()) else {
            return Err(unsupported(format!(
                "{ADAPTER_CONFIG} has the pattern `{pattern}` with {number}, which hexlift cannot read"
            )));
        };
        if regex.is_match(layer) {
            return Ok(Some(number));
        }
    }
    Ok(None)
}

impl Adapter {
    /// Reads the settings, and the names and shapes of the tensors.
    pub fn open(folder: &Path) -> Result<Self> {
        let fix = format!(
            "Pass the folder that PEFT's `save_pretrained` wrote, with {ADAPTER_CONFIG} and {ADAPTER_WEIGHTS}."
        );
        let existing = |name: &str| {
            let path = Some(folder.join(name)).filter(|path| path.exists());
            path.ok_or_else(|| unreadable(folder, &format!("is no folder with {name}"), &fix))
        };
        Ok(Self {
            settings: Settings::load(&existing(ADAPTER_CONFIG)?)?,
            tensors: Checkpoint::of_safetensors(vec![existing(ADAPTER_WEIGHTS)?])?,
            folder: folder.to_owned(),
            updates: BTreeMap::new(),
            replacements: BTreeMap::new(),
        })
    }

    /// The model that it says it was trained on.
    pub fn base_model(&self) -> Option<&str> {
        self.settings.base_model_name_or_path.as_deref()
    }

    /// Its folder, if that has the tokenizer with which it was trained.
    pub(crate) fn tokenizer_folder(&self) -> Option<&Path> {
        self.folder.join(TOKENIZER).exists().then_some(&self.folder)
    }

    pub(super) fn files(&self) -> [PathBuf; 2] {
        [ADAPTER_CONFIG, ADAPTER_WEIGHTS].map(|name| self.folder.join(name))
    }

    /// Finds a place in the model for each of the adapter's tensors.
    fn bind(&mut self, model: &Checkpoint) -> Result<()> {
        let mut unused: BTreeMap<&str, &String> = BTreeMap::new();
        for name in self.tensors.entries.keys() {
            unused.insert(name.strip_prefix(PREFIX).unwrap_or(name), name);
        }
        for (name, entry) in &model.entries {
            let Some((layer, kind)) = name.rsplit_once('.') else {
                continue;
            };
            let mut take = |ending: &str, shape: &[usize]| {
                let Some(own) = unused.remove(&*format!("{layer}.{ending}")) else {
                    return Ok(None);
                };
                match self.tensors.shape(own) {
                    found if found == shape => Ok(Some(own.clone())),
                    found => Err(mismatch(format!(
                        "`{layer}.{ending}` has the shape {found:?}, not {shape:?}"
                    ))),
                }
            };
            if let Some(whole) = take(kind, &entry.shape)?.or(take(&format!("base_layer.{kind}"), &entry.shape)?) {
                self.replacements.insert(name.clone(), whole);
            }
            let [outputs, inputs] = entry.shape[..] else {
                continue;
            };
            let (rank, scale) = self.settings.rank_and_scale(layer)?;
            let is_transposed = layer.ends_with("embed_tokens");
            let factors = if is_transposed {
                (
                    take("lora_embedding_A", &[rank, outputs])?,
                    take("lora_embedding_B", &[inputs, rank])?,
                )
            } else {
                (
                    take("lora_A.weight", &[rank, inputs])?,
                    take("lora_B.weight", &[outputs, rank])?,
                )
            };
            let (a, b) = match factors {
                (Some(a), Some(b)) => (a, b),
                (None, None) if self.replacements.contains_key(name) || !self.settings.surely_targets(layer) => {
                    continue;
                }
                _ => return Err(mismatch(format!("it lacks the factors for `{layer}`"))),
            };
            let magnitudes = match self.settings.use_dora {
                Some(true) if is_transposed => return Err(unsupported("the adapter has DoRA on the embedding".into())),
                Some(true) => {
                    let lacking = || mismatch(format!("it lacks DoRA's magnitudes for `{layer}`"));
                    Some(take("lora_magnitude_vector", &[outputs])?.ok_or_else(lacking)?)
                }
                _ => None,
            };
            let update = Update {
                a,
                b,
                scale,
                is_transposed,
                magnitudes,
            };
            self.updates.insert(name.clone(), update);
        }
        match unused.into_keys().next() {
            Some(name) => Err(mismatch(format!("the model has no place for `{name}`"))),
            None if self.tensors.entries.is_empty() => Err(mismatch("it holds no tensors".into())),
            None => Ok(()),
        }
    }

    /// Merges the adapter into `count` rows of a tensor, from `first` on.
    pub(super) fn apply(&self, name: &str, first: usize, count: usize, values: &mut Vec<f32>) -> Result<()> {
        if let Some(whole) = self.replacements.get(name) {
            *values = self.tensors.rows(whole, first, count)?;
        }
        let Some(update) = self.updates.get(name) else {
            return Ok(());
        };
        let (left, right) = if update.is_transposed {
            let columns = self.tensors.columns(&update.a, first, count)?;
            (columns.reversed_axes(), self.matrix(&update.b)?.reversed_axes())
        } else {
            let rank = self.tensors.shape(&update.b)[1];
            let rows = Array2::from_shape_vec((count, rank), self.tensors.rows(&update.b, first, count)?);
            (rows.expect("the rows are whole"), self.matrix(&update.a)?)
        };
        let mut rows = ArrayViewMut2::from_shape((count, right.ncols()), values).expect("the shapes were checked");
        general_mat_mul(update.scale, &left, &right, 1.0, &mut rows);
        if let Some(magnitudes) = &update.magnitudes {
            for (mut row, magnitude) in rows
                .rows_mut()
                .into_iter()
                .zip(self.tensors.rows(magnitudes, first, count)?)
            {
                row *= magnitude / row.dot(&row).sqrt();
            }
        }
        Ok(())
    }

    fn matrix(&self, name: &str) -> Result<Array2<f32>> {
        let shape = self.tensors.shape(name);
        Ok(Array2::from_shape_vec((shape[0], shape[1]), self.tensors.floats(name)?).expect("it is a matrix"))
    }
}

impl Checkpoint {
    /// From now on the tensors are read with the adapter merged into them.
    pub fn merge(&mut self, mut adapter: Adapter, ties_embeddings: bool) -> Result<()> {
        let is_table = |name: &&String| name.contains("embed_tokens.") || name.contains("lm_head.");
        if ties_embeddings && let Some(name) = adapter.tensors.entries.keys().find(is_table) {
            return Err(unsupported(format!(
                "the adapter has `{name}`, and the model uses one matrix as its embedding and its head"
            )));
        }
        adapter.bind(self)?;
        self.adapter = Some(adapter.into());
        Ok(())
    }

    /// Reads some columns of a matrix of floats, without converting the others.
    fn columns(&self, name: &str, first: usize, count: usize) -> Result<Array2<f32>> {
        let entry = &self.entries[name];
        let Storage::Floats(dtype) = entry.storage else {
            unreachable!("an adapter holds floats")
        };
        let height = entry.shape[0];
        let whole = Tensor::from_bytes(
            TensorType::new(dtype, entry.shape.clone()),
            self.row_bytes(entry, 0, height)?,
        );
        let values = whole.expect("the rows are whole").slice(1, first, 1, count).to_f32();
        Ok(Array2::from_shape_vec((height, count), values).expect("it is a matrix"))
    }
}
