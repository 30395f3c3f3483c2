//! LiteRT models whose work is dispatched to QNN.
//!
//! Each partition is a custom operator, whose options say where in the file its context binary lies.

use std::{
    collections::HashMap,
    io::{self, Write},
};

use hexlift_diag::Result;
use hexlift_flatbuffer::{Malformed, flex};
use hexlift_target::Soc;
use hexlift_tflite::{DISPATCH, Model, Operator, Signature, Subgraph, TensorInfo};

use crate::{Blob, Content, Context, Item, Method, Partition, QNN, Value, method::Arguments};

const OFFSET: &str = "bytecode_offset";
const SIZE: &str = "bytecode_size";
const GRAPH: &str = "name";

/// The metadata that keeps LiteRT from compiling the model again: the chip's maker and the chip, padded with zeros.
const STAMP: &str = "LiteRtStamp";
const STAMP_FIELD_BYTES: usize = 125;
const QUALCOMM: &str = "Qualcomm";
/// The key that Google's plugin gives a model that has no signatures.
const NO_SIGNATURE: &str = "<placeholder signature>";

/// A name in the characters that every runtime takes in a graph's.
pub fn graph_name(name: &str) -> String {
    name.replace(|c: char| !c.is_ascii_alphanumeric(), "_")
}

/// A subgraph that calls one graph of the context binary.
#[derive(Clone, Debug)]
pub struct Call {
    /// The graph's name.
    pub graph: String,
    /// The name of its signature, if it is to have one.
    pub key: Option<String>,
    /// In the graph's order, each with its name in the signature.
    pub inputs: Vec<(String, TensorInfo)>,
    /// The same for the outputs.
    pub outputs: Vec<(String, TensorInfo)>,
}

/// Writes a `.tflite` file.
pub fn write(file: &mut dyn Write, calls: &[Call], soc: &Soc, binary: &[u8]) -> io::Result<()> {
    /// LiteRT maps the file, so the binary then begins a page.
    const ALIGNMENT: usize = 4096;
    // The offset has a fixed width, so a first draft tells it.
    let offset = model(calls, soc, 0, 0).to_bytes().len().next_multiple_of(ALIGNMENT);
    let mut head = model(calls, soc, offset, binary.len()).to_bytes();
    head.resize(offset, 0);
    file.write_all(&head)?;
    file.write_all(binary)
}

fn model(calls: &[Call], soc: &Soc, offset: usize, size: usize) -> Model {
    let field = |text: &str| format!("{text:\0<STAMP_FIELD_BYTES$}");
    let mut model = Model {
        metadata: vec![(STAMP.to_owned(), (field(QUALCOMM) + &field(&soc.part)).into())],
        ..Model::default()
    };
    for call in calls {
        let ports = || call.inputs.iter().chain(&call.outputs);
        let mut inputs = Vec::from_iter(ports().map(|(name, _)| name.clone()).zip(0..));
        let outputs = inputs.split_off(call.inputs.len());
        let positions = |ports: &[(String, usize)]| Vec::from_iter(ports.iter().map(|&(_, tensor)| tensor));
        let options = flex::write_map(&[
            (OFFSET, flex::Value::Number(offset as u64)),
            (SIZE, flex::Value::Number(size as u64)),
            (GRAPH, flex::Value::Text(call.graph.as_bytes())),
        ]);
        let operator = Operator {
            name: DISPATCH.into(),
            is_custom: true,
            inputs: positions(&inputs).into_iter().map(Some).collect(),
            outputs: positions(&outputs),
            custom_options: options.into(),
            ..Operator::default()
        };
        let subgraph = Subgraph {
            name: call.graph.clone(),
            tensors: ports().map(|(_, tensor)| tensor.clone()).collect(),
            inputs: positions(&inputs),
            outputs: positions(&outputs),
            operators: vec![operator],
        };
        model.signatures.extend(call.key.clone().map(|key| Signature {
            key,
            subgraph: model.subgraphs.len(),
            inputs,
            outputs,
        }));
        model.subgraphs.push(subgraph);
    }
    model
}

/// Reads a `.tflite`, compiled or not.
pub(crate) fn read(blob: &Blob) -> Result<Item> {
    let damaged = |why: Malformed| blob.damaged("a LiteRT model", why);
    let model = Model::decode(&blob.bytes()).map_err(damaged)?;
    if !model.is_compiled() {
        return Ok(Item::new(blob, Content::Tflite(Box::new(model))));
    }
    let stamp = model.metadata.iter().find(|(name, _)| name == STAMP);
    let stamped = |field: usize| {
        let text = stamp?
            .1
            .chunks(STAMP_FIELD_BYTES)
            .nth(field)?
            .split(|&byte| byte == 0)
            .next()?;
        Some(String::from_utf8_lossy(text).into_owned())
    };
    let mut reader = Reader {
        blob,
        item: Item::new(blob, Content::LiteRt),
        other_maker: stamped(0).filter(|maker| !maker.eq_ignore_ascii_case(QUALCOMM)),
        stated_soc: stamped(1).and_then(|part| Soc::find(&part).ok()).map(|soc| soc.model),
        known: HashMap::new(),
    };
    for signature in model.entry_points() {
        let method = reader.method(&model.subgraphs[signature.subgraph], &signature);
        reader.item.methods.push(method.map_err(damaged)?);
    }
    Ok(reader.item)
}

struct Reader<'a> {
    blob: &'a Blob,
    item: Item,
    other_maker: Option<String>,
    stated_soc: Option<u32>,
    /// The position of each context, by its offset and size. Operators may share one.
    known: HashMap<[u64; 2], usize>,
}

impl Reader<'_> {
    fn method(&mut self, subgraph: &Subgraph, signature: &Signature) -> std::result::Result<Method, Malformed> {
        let value = |tensor: usize, name: Option<&String>| Value {
            id: tensor.to_string(),
            name: name.cloned(),
            ty: subgraph.tensors[tensor].ty(),
            conversion: None,
        };
        let ports = |ports: &[(String, usize)]| ports.iter().map(|(name, at)| value(*at, Some(name))).collect();
        let name = [&signature.key, &subgraph.name]
            .into_iter()
            .find(|name| !name.is_empty() && *name != NO_SIGNATURE);
        let mut method = Method {
            name: name.map_or("main", |name| name).to_owned(),
            inputs: ports(&signature.inputs),
            outputs: ports(&signature.outputs),
            ..Method::default()
        };
        for operator in &subgraph.operators {
            if !operator.is_dispatch() {
                *method.cpu_operators.entry(operator.name.to_string()).or_default() += 1;
                continue;
            }
            let arguments = Arguments::Positional {
                inputs: operator.inputs.iter().flatten().map(|&at| value(at, None)).collect(),
                outputs: operator.outputs.iter().map(|&at| value(at, None)).collect(),
            };
            method
                .partitions
                .push(self.partition(&operator.custom_options, arguments)?);
        }
        // A manifest knows it by its graph's name.
        if let [only] = &method.partitions[..]
            && only.graph == graph_name(&method.name)
        {
            method.name.clone_from(&only.graph);
        }
        Ok(method)
    }

    fn partition(&mut self, options: &[u8], arguments: Arguments) -> std::result::Result<Partition, Malformed> {
        const LONGEST_NAME: usize = 1024;
        let lookup = |key: &str| flex::lookup(options, key);
        let (Some(flex::Value::Number(offset)), Some(flex::Value::Number(size))) = (lookup(OFFSET)?, lookup(SIZE)?)
        else {
            return Err(Malformed("a partition does not say where its binary lies"));
        };
        let graph = match lookup(GRAPH)? {
            Some(flex::Value::Text(name)) if name.len() <= LONGEST_NAME => String::from_utf8_lossy(name).into_owned(),
            _ => String::new(),
        };
        let binary = self
            .blob
            .slice(offset, size)
            .ok_or(Malformed("its context binary lies past its end"))?;
        let mut contexts = 0..0;
        if self.other_maker.is_none() {
            let position = *self.known.entry([offset, size]).or_insert_with(|| {
                self.item.contexts.push(Context {
                    stated_soc: self.stated_soc,
                    ..Context::new(binary)
                });
                self.item.contexts.len() - 1
            });
            contexts = position..position + 1;
        }
        Ok(Partition {
            backend: self.other_maker.clone().unwrap_or_else(|| QNN.to_owned()),
            graph,
            contexts,
            arguments,
        })
    }
}
