//! The text of `inspect`.

use std::collections::BTreeMap;

use hexlift::{
    Checked, ContextReport, Dimension, GraphReport, Inspection, Library, MethodReport, ModelReport, Platform, Role,
    Soc, TensorReport, TensorType, ValueReport,
};

use super::{count, size, table};

pub fn inspection(item: &Inspection) -> String {
    let kind = match item.kind {
        "context_binary" => "QNN context binary",
        "pte" => "ExecuTorch program",
        "epcontext" => "EPContext model for ONNX Runtime",
        "litert" => "compiled LiteRT model",
        "tflite" => "LiteRT model",
        "dlc" => "DLC container",
        "genie_bundle" => "Genie bundle",
        "onnx" => "ONNX model",
        "library" => "Qualcomm library",
        "apk" => "Android app",
        "aar" => "Android library",
        other => other,
    };
    let mut text = format!("{}: {kind}, {}\n", item.path.display(), size(item.bytes));
    let inherited: usize = item.members.iter().map(|member| member.contexts.len()).sum();
    let contexts = &item.contexts[..item.contexts.len() - inherited];
    let mut facts = own_facts(item);
    if let [only] = contexts {
        if only.path != item.path {
            facts.push(("Binary", only.path.display().to_string()));
        }
        facts.extend(context_facts(only));
    }
    text += &fact_table(facts);
    text.extend(item.model.iter().map(model));
    text.extend(item.methods.iter().map(method));
    for (index, context) in contexts.iter().enumerate() {
        let graphs: String = context.graphs.iter().map(graph).collect();
        if contexts.len() == 1 {
            text += &graphs;
            break;
        }
        let place = if context.path == item.path {
            String::new()
        } else {
            format!(", {}", context.path.display())
        };
        text += &format!("  Context {index}{place}, {}\n", size(context.bytes));
        text.extend(
            (fact_table(context_facts(context).into()) + &graphs)
                .lines()
                .map(|line| format!("  {line}\n")),
        );
    }
    // An app has a dozen libraries, so they get a line each.
    let libraries = item.members.iter().filter_map(|member| {
        let [role, build, platform] = library_facts(member.library.as_ref()?).map(|(_, fact)| fact);
        let holder = format!("{}", item.path.display());
        let path = member.path.display().to_string();
        Some([
            path.strip_prefix(&holder)
                .unwrap_or(&path)
                .trim_start_matches(['!', '/'])
                .to_owned(),
            role,
            build,
            platform,
        ])
    });
    text += &table("  ", libraries);
    let others = item.members.iter().filter(|member| member.library.is_none());
    text + &others
        .map(|member| format!("\n{}", inspection(member)))
        .collect::<String>()
}

/// A label and its text.
type Fact = (&'static str, String);

fn fact_table(facts: Vec<Fact>) -> String {
    table("  ", facts.into_iter().map(|(label, fact)| [label.to_owned(), fact]))
}

fn own_facts(item: &Inspection) -> Vec<Fact> {
    let mut facts = Vec::from_iter(item.executorch.map(|layout| ("Layout", format!("ExecuTorch {layout}"))));
    facts.extend(item.library.iter().flat_map(library_facts));
    if let Some(dlc) = &item.dlc {
        facts.push((
            "Graph",
            if dlc.has_graph {
                "one that a device can compile"
            } else {
                "only compiled"
            }
            .to_owned(),
        ));
        facts.extend(dlc.converter_version.clone().map(|version| ("Converter", version)));
    }
    if let Some(genie) = &item.genie {
        facts.push(("Config", genie.config.clone()));
        facts.extend(genie.tokenizer.clone().map(|file| ("Tokenizer", file)));
        facts.extend(
            genie
                .context_size
                .map(|tokens| ("Context size", format!("{tokens} tokens"))),
        );
        facts.extend(
            genie
                .vocabulary
                .map(|tokens| ("Vocabulary", format!("{tokens} tokens"))),
        );
    }
    if let Some(manifest) = &item.bundle_manifest {
        facts.push((
            "Model",
            format!("{} in {}", manifest.model.family, manifest.target.precision),
        ));
    }
    if let Some(model) = &item.model {
        facts.extend(model.opset.map(|opset| ("Opset", opset.to_string())));
        facts.push(("Operators", counted(&model.operators)));
        let dynamic = Vec::from_iter(model.open_dimensions.iter().map(String::as_str)).join(", ");
        if !dynamic.is_empty() {
            facts.push(("Dynamic", dynamic));
        }
    }
    if let Some(manifest) = &item.manifest {
        for source in manifest.graphs.iter().map(|graph| &graph.source) {
            facts.push(("Source", format!("{} (SHA-256 {})", source.file, source.digest.sha256)));
        }
        for (name, form) in manifest.images.values().flatten() {
            facts.push(("Image", format!("{name}: {form}")));
        }
        let mut recorded: Vec<_> = manifest.preprocessing.values().collect();
        recorded.dedup();
        facts.extend(
            recorded
                .into_iter()
                .map(|preprocessing| ("Input", preprocessing.to_string())),
        );
        facts.extend(manifest.verdict.map(|verdict| ("Verdict", verdict.to_string())));
    }
    facts
}

fn build(version: Option<hexlift::SdkVersion>, build_id: Option<&String>) -> String {
    let id = build_id.map(|id| format!(" ({id})")).unwrap_or_default();
    version.map_or_else(|| "not stated".to_owned(), |version| format!("QAIRT {version}{id}"))
}

fn context_facts(context: &ContextReport) -> [Fact; 2] {
    let chip = match Soc::from_model(context.soc_model) {
        Some(soc) => soc.to_string(),
        None if context.soc_model == 0 => "not stated".to_owned(),
        None => format!("QNN's number {}", context.soc_model),
    };
    let arch = context
        .htp_arch
        .map(|arch| format!(", HTP V{arch}"))
        .unwrap_or_default();
    [
        ("SDK", build(context.sdk_version, context.build_id.as_ref())),
        ("Chip", chip + &arch),
    ]
}

fn library_facts(library: &Library) -> [Fact; 3] {
    let role = match library.role {
        Role::Backend => "HTP backend",
        Role::System => "reader of context binaries",
        Role::Stub => "Stub",
        Role::Skel => "Skel",
        Role::Prepare => "on-device compiler",
        Role::Extensions => "HTP settings",
        Role::Genie => "Genie",
        Role::Dispatch => "LiteRT's dispatch library",
        _ => "other",
    };
    let arch = library
        .htp_arch
        .map(|arch| format!(" for HTP V{arch}"))
        .unwrap_or_default();
    let platform = match library.platform {
        Platform::Android => format!("Android, {}", library.machine),
        Platform::Linux => format!("Linux, {}", library.machine),
        _ => "the DSP".to_owned(),
    };
    [
        ("Role", format!("{role}{arch}")),
        ("SDK", build(library.sdk_version, library.build_id.as_ref())),
        ("Runs on", platform),
    ]
}

fn counted(operators: &BTreeMap<String, usize>) -> String {
    operators
        .iter()
        .map(|(name, count)| format!("{name} {count}"))
        .collect::<Vec<_>>()
        .join(", ")
}

fn values(indent: &str, inputs: &[ValueReport], outputs: &[ValueReport]) -> String {
    let row = |role: &str, (position, value): (usize, &ValueReport)| {
        let text = |dimension: &Dimension| match dimension {
            Dimension::Fixed(size) => size.to_string(),
            Dimension::Open(name) => name.clone(),
        };
        let shape = value
            .shape
            .as_ref()
            .map(|dims| format!("[{}]", dims.iter().map(text).collect::<Vec<_>>().join(", ")));
        let dtype = value.dtype.map_or_else(|| "?".to_owned(), |dtype| dtype.to_string());
        [
            role.to_owned(),
            value.name.clone().unwrap_or_else(|| position.to_string()),
            dtype + &shape.unwrap_or_default(),
        ]
    };
    let inputs = inputs.iter().enumerate().map(|input| row("input", input));
    table(
        indent,
        inputs.chain(outputs.iter().enumerate().map(|output| row("output", output))),
    )
}

fn model(model: &ModelReport) -> String {
    let verdict = match (model.refusals.is_empty(), model.checked) {
        (true, Checked::Operators) => "hexlift has every operator; attributes and shapes were not checked",
        (true, Checked::Nodes) => "hexlift refuses no node; the weights were not read",
        (true, _) => "hexlift refuses no node",
        (false, Checked::Operators) => "Going by operator names alone, hexlift would refuse:",
        (false, _) => "hexlift would refuse:",
    };
    let refusals: String = model
        .refusals
        .iter()
        .map(|refusal| format!("    {}\n", refusal.message))
        .collect();
    format!("{}  {verdict}\n{refusals}", values("  ", &model.inputs, &model.outputs))
}

fn method(method: &MethodReport) -> String {
    let mut backends = BTreeMap::<_, usize>::new();
    for partition in &method.partitions {
        *backends.entry(&partition.backend).or_default() += 1;
    }
    let mut parts: Vec<_> = backends
        .into_iter()
        .map(|(name, number)| count(number, &format!("{name} partition")))
        .collect();
    if method
        .partitions
        .iter()
        .any(|partition| partition.backend == "QNN" && partition.contexts.is_empty())
    {
        parts.push("compiled on the device".to_owned());
    }
    if method.cpu_operators.is_empty() {
        parts.push("nothing on the CPU".to_owned());
    } else {
        parts.push(format!("on the CPU: {}", counted(&method.cpu_operators)));
    }
    format!(
        "  Method {}: {}\n{}",
        method.name,
        parts.join(", "),
        values("    ", &method.inputs, &method.outputs)
    )
}

fn graph(graph: &GraphReport) -> String {
    let facts = [
        graph.vtcm_bytes.map(|bytes| format!(", {} MB of VTCM", bytes >> 20)),
        graph
            .spill_fill_bytes
            .map(|bytes| format!(", {} of spill-fill", size(bytes))),
        graph
            .shared_weights_bytes
            .filter(|&bytes| bytes > 0)
            .map(|bytes| format!(", {} of shared weights", size(bytes))),
        graph
            .optimization_level
            .filter(|&level| level > 0)
            .map(|level| format!(", optimization level {level}")),
    ];
    let row = |role: &str, tensor: &TensorReport| {
        let encoding = tensor
            .encoding
            .map(|encoding| format!("scale {}, zero point {}", encoding.scale, encoding.zero_point));
        [
            role.to_owned(),
            tensor.name.clone(),
            TensorType::new(tensor.dtype, tensor.shape.clone()).to_string(),
            encoding.unwrap_or_default(),
        ]
    };
    let rows = graph
        .inputs
        .iter()
        .map(|input| row("input", input))
        .chain(graph.outputs.iter().map(|output| row("output", output)));
    format!(
        "  Graph {}{}\n{}",
        graph.name,
        facts.into_iter().flatten().collect::<String>(),
        table("    ", rows)
    )
}
