//! Tells what a file is when it turns out not to be ONNX.

/// What the file looks like and what to do, if it begins like a format that users mistake for a model.
pub fn other_format(bytes: &[u8]) -> Option<(&'static str, &'static str)> {
    const EXPORT_TORCH: &str =
        "Export it to ONNX first, with torch.onnx.export(model, example_inputs, \"model.onnx\").";
    let at = |offset: usize, magic: &[u8]| bytes.get(offset..).is_some_and(|rest| rest.starts_with(magic));
    let head = String::from_utf8_lossy(&bytes[..bytes.len().min(256)]).to_lowercase();
    let text = head.trim_start_matches(|c: char| c.is_whitespace() || c == '\u{feff}');
    Some(if bytes.is_empty() {
        ("empty", "Export or download the model again.")
    } else if text.starts_with("version ") && text.contains("git-lfs") {
        (
            "a Git LFS pointer, not the model itself",
            "Run `git lfs pull` in its repository.",
        )
    } else if is_task_bundle(bytes) {
        (
            "a MediaPipe task bundle (.task), which is a zip archive of models",
            "Unpack it with unzip, and pass each .tflite file in it. For a language model, see `hexlift llm build`.",
        )
    } else if at(0, b"PK\x03\x04") && is_exported_program(bytes) {
        (
            "a program that torch.export saved (.pt2)",
            "Compile it from Python, with PyTorch installed: hexlift.compile(\"model.pt2\", soc=\"SM8650\").",
        )
    } else if at(0, b"PK\x03\x04") {
        ("a zip archive, as PyTorch's .pt and .pth files are", EXPORT_TORCH)
    } else if matches!(bytes, [0x80, 2..=5, ..]) {
        ("a Python pickle, as older PyTorch files are", EXPORT_TORCH)
    } else if at(4, b"TFL3") {
        (
            "a LiteRT model",
            "Pass an ONNX model here. `hexlift compile` takes the .tflite itself.",
        )
    } else if at(0, b"LITERTLM") {
        (
            "a LiteRT-LM container (.litertlm), whose graphs only that runtime can chain",
            "Download the Hugging Face model that it was made from, and pass that folder to `hexlift llm build`.",
        )
    } else if at(4, b"ET1") {
        (
            "an ExecuTorch program",
            "Export the PyTorch module that it was made from to ONNX.",
        )
    } else if at(4, b"ORTM") {
        (
            "in ONNX Runtime's own .ort format",
            "Use the .onnx file that it was made from.",
        )
    } else if at(0, b"GGUF") {
        (
            "a GGUF file, which holds a language model's weights but no graph",
            "Pass it to `hexlift llm build`.",
        )
    } else if at(8, b"{\"") {
        (
            "a safetensors file, which holds weights but no graph",
            "For a language model, pass its folder to `hexlift llm build`. Export any other to ONNX, with torch.onnx.export.",
        )
    } else if at(0, b"\x89HDF") {
        (
            "an HDF5 file, as Keras models are",
            "Convert it to ONNX first, for instance with tf2onnx.",
        )
    } else if at(0, b"\0\0\0\x02\0\0\0") {
        (
            "a QNN context binary, which is already compiled",
            "Use `hexlift inspect` or `hexlift run` on it.",
        )
    } else if text.starts_with("<!doctype") || text.starts_with("<html") {
        ("a web page", "Download the raw file, not the page that shows it.")
    } else {
        return None;
    })
}

/// These are in the archives from PyTorch 2.8 on, and in the earlier ones.
fn is_exported_program(archive: &[u8]) -> bool {
    lists(archive, b"/archive_format") || lists(archive, b"serialized_exported_program.json")
}

/// MediaPipe puts a few zeros before the archive, to align its members.
fn is_task_bundle(bytes: &[u8]) -> bool {
    let zeros = bytes.iter().take(16).take_while(|&&byte| byte == 0).count();
    bytes[zeros..].starts_with(b"PK\x03\x04") && (lists(bytes, b".tflite") || lists(bytes, b"TF_LITE_"))
}

/// A zip archive lists its members at its end.
fn lists(archive: &[u8], name: &[u8]) -> bool {
    const LISTING_BYTES: usize = 1 << 20;
    let listing = &archive[archive.len().saturating_sub(LISTING_BYTES)..];
    listing.windows(name.len()).any(|window| window == name)
}
