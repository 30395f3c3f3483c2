//! Building a graph, node by node.

use std::{ffi::CString, ptr};

use crate::{
    Backend, Context, DataType, Error, Estimate, Result, TensorInfo, TensorRole,
    abi::{self, Array, Handle, HtpSetting},
    profile::{Level, Profile},
    tensor::Descriptor,
};

/// How the compiler treats a graph.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct GraphOptions {
    /// From 1 to 3.
    pub optimization_level: u8,
    /// The on-chip memory to use, in megabytes. `None` is the most that the compiler knows the chip to have.
    pub vtcm_mb: Option<u32>,
}

impl Default for GraphOptions {
    fn default() -> Self {
        Self {
            optimization_level: 3,
            vtcm_mb: None,
        }
    }
}

impl GraphOptions {
    fn settings(self) -> [HtpSetting; 2] {
        const OPTIMIZATION: u32 = 1;
        const LEVEL: u32 = 3;
        const VTCM_MB: u32 = 3;
        [
            HtpSetting::new(&[OPTIMIZATION, 0, LEVEL, f32::from(self.optimization_level).to_bits()]),
            // Always set: the default is 4 MB, even on chips with 2.
            HtpSetting::new(&[VTCM_MB, 0, self.vtcm_mb.unwrap_or(0)]),
        ]
    }
}

/// A tensor of the graph that is being built.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct TensorId(usize);

/// The value of an operator's parameter.
#[derive(Clone, Copy, Debug)]
#[expect(missing_docs, reason = "the names say it all")]
#[non_exhaustive]
pub enum Param {
    Bool(bool),
    Int32(i32),
    Uint32(u32),
    Float32(f32),
    Tensor(TensorId),
}

/// One use of an operator from Qualcomm's standard package.
#[derive(Clone, Copy, Debug)]
pub struct Node<'a> {
    /// What the log calls the node.
    pub name: &'a str,
    /// The operator, such as `Conv2d`.
    pub op_type: &'a str,
    /// The parameters, by name.
    pub params: &'a [(&'a str, Param)],
    /// The tensors that it reads.
    pub inputs: &'a [TensorId],
    /// The tensors that it writes.
    pub outputs: &'a [TensorId],
}

/// A graph that takes tensors, and nodes in topological order.
pub struct GraphBuilder<'a> {
    backend: &'a Backend,
    handle: Handle,
    tensors: Vec<Descriptor>,
    has_failed_node: bool,
}

impl Context {
    /// Begins a graph.
    pub fn create_graph(&self, name: &str, options: GraphOptions) -> Result<GraphBuilder<'_>> {
        if name.is_empty() {
            return Err(Error::Argument(
                "a graph without a name could not be retrieved".to_owned(),
            ));
        }
        let name = CString::new(name)?;
        let mut handle = ptr::null_mut();
        // SAFETY: the context is live, and the name and settings outlive the call.
        let status = abi::with_configs(&options.settings(), |configs| unsafe {
            (self.backend.api.graph_create)(self.handle, name.as_ptr(), configs, &mut handle)
        });
        Error::check("creating the graph", status)?;
        Ok(GraphBuilder {
            backend: &self.backend,
            handle,
            tensors: Vec::new(),
            has_failed_node: false,
        })
    }
}

impl GraphBuilder<'_> {
    /// Adds a tensor. A constant needs `data`. The binary lists inputs and outputs in the order of these calls.
    pub fn add_tensor(&mut self, info: &TensorInfo, role: TensorRole, data: Option<Vec<u8>>) -> Result<TensorId> {
        if data.is_some() != (role == TensorRole::Constant) {
            return Err(Error::Argument(format!(
                "`{}` must have data if and only if it is a constant",
                info.name
            )));
        }
        let mut descriptor = Descriptor::new(info, role, data)?;
        let mut raw = descriptor.raw();
        // SAFETY: the graph is live, and the descriptor outlives the call.
        Error::check("creating a tensor", unsafe {
            (self.backend.api.tensor_create)(self.handle, &mut raw)
        })?;
        descriptor.set_id(raw.id);
        self.tensors.push(descriptor);
        Ok(TensorId(self.tensors.len() - 1))
    }

    /// Frees our copy of a constant that no further node will read. The library has its own.
    pub fn release(&mut self, tensor: TensorId) {
        self.tensors[tensor.0].data = None;
    }

    /// Validates a node and adds it. After one failure, later nodes are only validated, and the graph is lost.
    pub fn add_node(&mut self, node: Node<'_>) -> Result<()> {
        let result = self.try_add_node(node);
        self.has_failed_node |= result.is_err();
        result
    }

    fn try_add_node(&mut self, node: Node<'_>) -> Result<()> {
        let name = CString::new(node.name)?;
        let op_type = CString::new(node.op_type)?;
        let names = node
            .params
            .iter()
            .map(|&(name, _)| CString::new(name))
            .collect::<Result<Vec<_>, _>>()?;
        let params = names
            .iter()
            .zip(node.params)
            .map(|(name, &(_, value))| self.raw_param(name, value));
        let params = params.collect::<Result<Vec<_>>>()?;
        let inputs = node
            .inputs
            .iter()
            .map(|&id| self.raw_tensor(id))
            .collect::<Result<Vec<_>>>()?;
        let outputs = node
            .outputs
            .iter()
            .map(|&id| self.raw_tensor(id))
            .collect::<Result<Vec<_>>>()?;
        let config = abi::OpConfig {
            version: 1,
            name: name.as_ptr(),
            package: c"qti.aisw".as_ptr(),
            op_type: op_type.as_ptr(),
            params: Array::of(&params),
            inputs: Array::of(&inputs),
            outputs: Array::of(&outputs),
        };
        let api = &self.backend.api;
        // SAFETY: the handles are live, and everything that `config` points to outlives the calls.
        unsafe {
            Error::check("validation", (api.validate_op)(self.backend.handle, config))?;
            if self.has_failed_node {
                Ok(())
            } else {
                Error::check("adding the node", (api.add_node)(self.handle, config))
            }
        }
    }

    fn raw_tensor(&mut self, id: TensorId) -> Result<abi::Tensor> {
        let tensor = &mut self.tensors[id.0];
        if tensor.role == TensorRole::Constant && tensor.data.is_none() {
            return Err(Error::Argument("a node reads a constant that was released".to_owned()));
        }
        Ok(tensor.raw())
    }

    fn raw_param(&mut self, name: &CString, value: Param) -> Result<abi::Param> {
        let scalar = |DataType(data_type), bits: u32| abi::ParamValue {
            scalar: abi::Scalar {
                data_type,
                bits: bits.into(),
            },
        };
        Ok(abi::Param {
            is_tensor: matches!(value, Param::Tensor(_)).into(),
            name: name.as_ptr(),
            value: match value {
                Param::Bool(value) => scalar(DataType::BOOL, value.into()),
                Param::Int32(value) => scalar(DataType::INT32, value.cast_unsigned()),
                Param::Uint32(value) => scalar(DataType::UINT32, value),
                Param::Float32(value) => scalar(DataType::FLOAT32, value.to_bits()),
                Param::Tensor(id) => abi::ParamValue {
                    tensor: self.raw_tensor(id)?,
                },
            },
        })
    }

    /// Runs Qualcomm's compiler. For a few chips it also simulates the graph, and there is an estimate.
    pub fn finalize(self) -> Result<Option<Estimate>> {
        // The compiler takes an invalid graph without complaint, and then crashes or computes garbage.
        if self.has_failed_node {
            return Err(Error::Argument("the graph has a node that was refused".to_owned()));
        }
        let profile = Profile::create(self.backend, Level::Basic)?;
        // SAFETY: the handles are live.
        Error::check("finalize", unsafe {
            (self.backend.api.finalize)(self.handle, profile.handle, ptr::null_mut())
        })?;
        profile.estimate()
    }
}
