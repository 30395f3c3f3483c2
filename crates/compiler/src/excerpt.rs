//! Some of a program's nodes, cut out as a program of their own, in which a fault of Qualcomm's compiler is looked for.

use std::collections::{BTreeSet, HashMap, HashSet};

use hexlift_diag::{Error, Result};
use hexlift_ir::{Graph, Imported, Origin, Value};
use hexlift_tensor::Tensor;

use crate::{
    accuracy::{Deviation, Parts},
    htp::remedies::forms,
    precision::Precision,
    program::{Optimized, Program},
    rewrite::{Numerics, Remedy},
    scheme::Scheme,
};

/// A program with the inputs that it gets in the model. It is cheap to clone.
#[derive(Clone)]
pub struct Excerpt {
    program: Program,
    samples: Vec<Vec<Tensor>>,
    /// For each output, the position of its region among those that were cut.
    regions: Vec<usize>,
    /// The names of the model's own inputs and outputs.
    model_ports: BTreeSet<String>,
}

/// One of the model's nodes, as the program computes it.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct ExcerptNode {
    /// Its name and its operator in the model.
    pub origin: Origin,
    /// The coarsest precision of the operators that it became.
    pub precision: Precision,
}

impl Excerpt {
    /// A whole program, with the inputs of each sample.
    pub fn whole(program: Program, samples: Vec<Vec<Tensor>>) -> Self {
        let g = program.graph();
        let ports = g.inputs().iter().chain(g.outputs());
        Self {
            regions: vec![0; g.outputs().len()],
            model_ports: ports.map(|(name, _)| name.clone()).collect(),
            program,
            samples,
        }
    }

    /// The program, which has the options of the one that it was cut from.
    pub fn program(&self) -> &Program {
        &self.program
    }

    /// The inputs of each sample.
    pub fn samples(&self) -> &[Vec<Tensor>] {
        &self.samples
    }

    /// The model's nodes, in the order in which they begin.
    pub fn nodes(&self) -> Vec<ExcerptNode> {
        let g = self.program.graph();
        let mut nodes = Vec::new();
        let mut positions = HashMap::new();
        for (value, _) in g.live().into_iter().filter(|&(value, _)| g.op(value).is_some()) {
            let origin = g.origin(value);
            let precision = self.program.scheme().precision(g, value);
            let position = *positions.entry(&origin.name).or_insert_with(|| {
                nodes.push(ExcerptNode {
                    origin: Origin::clone(origin),
                    precision,
                });
                nodes.len() - 1
            });
            nodes[position].precision = precision.min(nodes[position].precision);
        }
        nodes
    }

    /// The same excerpt with an edit of the plan at some more nodes.
    #[must_use]
    pub fn with_remedy(&self, remedy: Remedy, names: &[String]) -> Self {
        let mut repairs = self.program.optimized().options().repairs.clone();
        repairs.entry(remedy).or_default().extend(names.iter().cloned());
        Self {
            program: self.program.clone().with_repairs(repairs),
            ..self.clone()
        }
    }

    /// The names of the nodes and ports that a remedy would change, and that do not have it yet.
    pub fn sites(&self, remedy: Remedy) -> Vec<String> {
        let options = self.program.optimized().options();
        let mut names = Vec::from_iter(self.nodes().into_iter().map(|node| node.origin.name));
        for port in &self.model_ports {
            if !names.contains(port) {
                names.push(port.clone());
            }
        }
        names.retain(|name| options.repairs.get(&remedy).is_none_or(|have| !have.contains(name)));

        let mut changed = BTreeSet::new();
        if !remedy.rewrites_graph() {
            let mut plan = self.with_remedy(remedy, &names).program.lower();
            changed = plan.repairs.remove(&remedy).unwrap_or_default();
        } else if options.numerics == Numerics::Fp16 {
            let mut g = self.program.graph().clone();
            for (value, _) in g.live() {
                if forms::apply(&mut g, value, remedy).is_ok_and(|replacement| replacement != value) {
                    changed.insert(g.origin(value).name.clone());
                }
            }
        }
        names.retain(|name| changed.contains(name));
        names
    }

    /// Puts regions side by side, each given by its nodes' names. What a region reads from other nodes becomes an input
    /// of its own, with the simulated values, so no error passes from one to another.
    pub fn cut(&self, regions: &[Vec<String>]) -> Result<Self> {
        let mut cutter = Cutter::new(&self.program);
        let mut of_outputs = Vec::new();
        for (position, names) in regions.iter().enumerate() {
            cutter
                .copy_region(&names.iter().collect())
                .map_err(|_| Error::internal("an operator no longer fits its operands"))?;
            of_outputs.resize(cutter.graph.outputs().len(), position);
        }
        let options = self.program.optimized().options().clone();
        Ok(Self {
            samples: self.simulated(&cutter.sources)?,
            program: Program::new(Optimized::as_written(cutter.graph, options), cutter.scheme),
            regions: of_outputs,
            model_ports: self.model_ports.clone(),
        })
    }

    /// The tensors of some values, for each sample.
    fn simulated(&self, values: &[Value]) -> Result<Vec<Vec<Tensor>>> {
        let mut g = self.program.graph().clone();
        let own_outputs = g.outputs().len();
        for &value in values {
            g.add_output("", value);
        }
        let simulate = |inputs: &Vec<Tensor>| Ok(self.program.scheme().run(&g, inputs)?.split_off(own_outputs));
        self.samples.iter().map(simulate).collect()
    }

    /// The positions of the regions whose outputs on the NPU, given for each sample, are further from the simulation
    /// than its kernels' errors explain. `None` if there is no simulation to go by.
    pub fn miscompiled_regions(&self, actual: &[Vec<Tensor>]) -> Option<BTreeSet<usize>> {
        /// A search fails many builds, so one that is far off is spared the later simulations.
        const FEWEST_SIMULATIONS: u64 = 3;
        const FAR_OFF: f64 = 5.0 * Deviation::LIMIT;
        let g = self.program.graph();
        let simulate_all = |seed: Option<u64>| -> Option<Vec<Vec<Tensor>>> {
            let simulate = |(number, inputs): (u64, &Vec<Tensor>)| {
                self.program.simulate_plan(inputs, seed.map(|seed| seed << 32 | number))
            };
            (0..).zip(&self.samples).map(simulate).collect()
        };

        let simulated = simulate_all(None)?;
        let parts = Parts::of_outputs(&Imported::from(g.clone()));
        let mut deviations = Vec::from_iter(parts.iter().map(Deviation::new));
        for (sample, inputs) in self.samples.iter().enumerate() {
            let in_floats = g.run(inputs).ok()?;
            for (output, deviation) in deviations.iter_mut().enumerate() {
                deviation.add_result(&actual[sample][output], &simulated[sample][output], &in_floats[output]);
            }
        }
        let mut measured = 0;
        for seed in 0..Deviation::MOST_SIMULATIONS {
            let is_settled = |deviation: &Deviation| {
                deviation.is_explained() || (measured >= FEWEST_SIMULATIONS && deviation.ratio() > FAR_OFF)
            };
            if deviations.iter().all(is_settled) {
                break;
            }
            let Some(with_errors) = simulate_all(Some(seed)) else {
                continue;
            };
            measured += 1;
            for (sample, moved) in with_errors.iter().enumerate() {
                for (output, deviation) in deviations.iter_mut().enumerate() {
                    deviation.add_simulation(&moved[output], &simulated[sample][output]);
                }
            }
        }
        let unexplained = (0..deviations.len()).filter(|&output| !deviations[output].is_explained());
        let regions = BTreeSet::from_iter(unexplained.map(|output| self.regions[output]));
        (regions.is_empty() || measured > 0).then_some(regions)
    }
}

/// Copies regions of a program into a new graph, with their encodings.
struct Cutter<'a> {
    from: &'a Program,
    graph: Graph,
    scheme: Scheme,
    /// For each of the new graph's inputs, the value that it stands for.
    sources: Vec<Value>,
    used_names: HashSet<String>,
}

impl<'a> Cutter<'a> {
    fn new(from: &'a Program) -> Self {
        Self {
            from,
            graph: Graph::default(),
            scheme: Scheme {
                quantized_io: from.scheme().quantized_io,
                ..Scheme::default()
            },
            sources: Vec::new(),
            used_names: HashSet::new(),
        }
    }

    fn copy_region(&mut self, names: &HashSet<&String>) -> hexlift_ir::Result<()> {
        let g = self.from.graph();
        let is_inside = |value: Value| g.op(value).is_some() && names.contains(&g.origin(value).name);
        let mut copies = HashMap::new();
        let mut read_outside = BTreeSet::from_iter(g.outputs().iter().map(|(_, value)| *value));
        for (value, _) in g.live() {
            let Some(op) = g.op(value).filter(|_| is_inside(value)) else {
                read_outside.extend(g.operands(value));
                continue;
            };
            let mut operands = Vec::new();
            for &operand in g.operands(value) {
                let copy = match copies.get(&operand) {
                    Some(&copy) => copy,
                    None => self.feed(operand)?,
                };
                copies.insert(operand, copy);
                operands.push(copy);
            }
            self.graph.current_origin = g.origin(value).clone();
            let copy = self.graph.apply(op.clone(), &operands)?;
            if let Some(kernel) = self.from.scheme().kernels.get(&value) {
                self.scheme.kernels.insert(copy, kernel.clone());
            }
            self.copy_encoding(value, copy);
            copies.insert(value, copy);
        }
        for value in read_outside.into_iter().filter(|&value| is_inside(value)) {
            let name = self.port_name(g.outputs(), value);
            self.graph.add_output(&name, copies[&value]);
        }
        Ok(())
    }

    /// Adds a value that the region does not compute, as a constant or an input.
    fn feed(&mut self, value: Value) -> hexlift_ir::Result<Value> {
        let g = self.from.graph();
        if let Some(tensor) = g.tensor(value) {
            let params = g.quant_params(value).cloned();
            return Ok(self.graph.constant_with_params(tensor.clone(), params));
        }
        let name = self.port_name(g.inputs(), value);
        let input = self.graph.add_model_input(&name, g.ty(value).clone())?;
        self.copy_encoding(value, input);
        self.sources.push(value);
        Ok(input)
    }

    fn copy_encoding(&mut self, value: Value, copy: Value) {
        if let Some(encoding) = self.from.encoding(value) {
            self.scheme.encodings.insert(copy, encoding);
        }
    }

    /// A value that was a port keeps its name, under which it may have a remedy.
    fn port_name(&mut self, ports: &[(String, Value)], value: Value) -> String {
        let own = ports.iter().find(|(_, port)| *port == value);
        let mut name = own.map_or_else(|| format!("hexlift_cut{}", value.index()), |(name, _)| name.clone());
        while !self.used_names.insert(name.clone()) {
            name.push('_');
        }
        name
    }
}
