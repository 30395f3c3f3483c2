//! Runs a reference's samples through an artifact, and asks two questions of each output: did the NPU compute the plan,
//! and is that close enough to the model?

use hexlift_compiler::{Precision, Program};
use hexlift_diag::Result;

use super::{OutputCheck, PlanCheck, Reference, Tolerance, Verification, pairing, plan, reference::OutputResults};
use crate::{artifact::Interface, data::NamedTensors, event::Event, executor::Executor, toolchain::Toolchain};

pub(crate) struct Judge<'a> {
    pub toolchain: &'a Toolchain,
    pub interface: &'a Interface<'a>,
    pub reference: &'a Reference,
}

impl Judge<'_> {
    /// Asks both questions, or without the `program` only the second.
    pub fn verdict(
        &self,
        mut executor: Executor,
        program: Option<&Program>,
        tolerance: Tolerance,
        precision: Precision,
    ) -> Result<Verification> {
        let samples = &self.reference.samples;
        let results = self.run(&mut executor)?;
        let plan = program
            .map(|program| self.against_plan(program, &results))
            .unwrap_or_default();

        let mut outputs = Vec::new();
        for OutputResults { name, pairs } in &results {
            let (_, expected) = &pairs[0];
            let parts = samples.outputs.parts(name, expected);
            for limit in tolerance.limits(precision, expected.dtype().is_float()) {
                let mut check = OutputCheck::new(name, &parts, pairs, limit);
                self.interface.name.clone_into(&mut check.graph);
                check.soc = self.soc();
                outputs.push(check);
            }
        }

        let follows_plan = !plan.is_empty();
        let failures: Vec<_> = outputs
            .iter()
            .filter_map(|check| check.finding(samples.are_generated(), follows_plan))
            .collect();
        let (device, warnings) = executor.finish();
        let mut verification = Verification {
            passed: failures.is_empty(),
            samples: samples.inputs.len(),
            generated_inputs: samples.are_generated(),
            calibration_inputs: samples.have_calibrated,
            unshared_twin: false,
            plan: Vec::new(),
            outputs,
            layers: None,
            device,
            findings: [failures, warnings].concat(),
        };
        verification.add_plan_checks(plan);
        Ok(verification)
    }

    /// Asks only the first question.
    pub fn plan_checks(&self, mut executor: Executor, program: &Program) -> Result<Vec<PlanCheck>> {
        Ok(self.against_plan(program, &self.run(&mut executor)?))
    }

    fn against_plan(&self, program: &Program, results: &[OutputResults]) -> Vec<PlanCheck> {
        self.toolchain.report(Event::Stage("Simulating the plan on the CPU"));
        let located = |check| PlanCheck {
            graph: self.interface.name.to_owned(),
            soc: self.soc(),
            ..check
        };
        plan::check(program, self.reference, results)
            .into_iter()
            .map(located)
            .collect()
    }

    fn soc(&self) -> Option<String> {
        Some(self.interface.calls.first()?.soc()?.part.clone())
    }

    /// Returns each of the model's outputs, in its order.
    fn run(&self, executor: &mut Executor) -> Result<Vec<OutputResults>> {
        let Self {
            toolchain,
            interface,
            reference,
        } = self;
        let inputs = pairing::inputs(&reference.samples.inputs[0], &interface.inputs)?;
        let outputs = pairing::outputs(&reference.outputs[0], &interface.outputs)?;
        for sample in &reference.outputs[1..] {
            pairing::outputs(sample, &interface.outputs)?;
        }
        for (what, pairing) in [("inputs", &inputs), ("outputs", &outputs)] {
            if pairing.by_position {
                let notice = format!("The artifact's {what} have other names, and are matched by position");
                toolchain.report(Event::Notice(&notice));
            }
        }

        let in_artifact_order = |sample: &NamedTensors| {
            let mut placed: Vec<_> = inputs.ports.iter().zip(sample).collect();
            placed.sort_by_key(|&(port, _)| port);
            placed.into_iter().map(|(_, named)| named.clone()).collect()
        };
        let samples: Vec<_> = reference.samples.inputs.iter().map(in_artifact_order).collect();
        let actual = executor.execute(interface, &samples)?;

        let mut results = Vec::new();
        for (output, &port) in outputs.ports.iter().enumerate() {
            let on_npu = actual.iter().map(|sample| &sample[port].1);
            results.push(reference.results(output, on_npu, |tensor| {
                interface.outputs[port].dequantized(tensor.clone())
            }));
        }
        Ok(results)
    }
}
