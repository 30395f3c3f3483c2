//! `--allow-cpu`: partitions a model that cannot run on the NPU whole, and moves to the CPU what is then refused.

use hexlift_diag::{Code, Error, ErrorKind, Result};
use hexlift_frontend::Frontend;

use super::{
    driver::Driver,
    model::{Model, import_all},
};
use crate::stages::{BuildError, Fault, ImportedModel, Recipe};

/// Imports the models, and runs `attempt` on them. What lowering or Qualcomm's compiler refuses is only found out by
/// trying, so with `--allow-cpu` it is run again for as long as a refusal moves further nodes.
pub(super) fn search<T>(
    driver: Driver,
    frontends: Vec<Box<dyn Frontend>>,
    mut recipe: Recipe,
    attempt: impl Fn(Vec<Model>, &Recipe) -> Result<T, BuildError>,
) -> Result<T, BuildError> {
    let imported = import_all(driver, &frontends, &recipe)?;
    if !driver.request.options.allow_cpu {
        drop(frontends);
        let prepare = |(index, model)| {
            Model::new(driver, index, &model, &recipe).map_err(|error| BuildError::of_model(index, error))
        };
        let models = imported
            .into_iter()
            .enumerate()
            .map(prepare)
            .collect::<Result<_, _>>()?;
        return attempt(models, &recipe);
    }

    let mut slots = Vec::new();
    for (frontend, imported) in frontends.into_iter().zip(imported) {
        if !imported.whole.refusals.is_empty() || imported.has_encodings_of_partitions() {
            recipe.partitioned.entry(imported.name.clone()).or_default();
        }
        slots.push(Slot {
            frontend,
            imported,
            prepared: None,
        });
    }
    loop {
        let prepare = |(index, slot): (usize, &mut Slot)| {
            slot.prepare(driver, index, &recipe)
                .map_err(|error| BuildError::of_model(index, error))
        };
        let models = slots.iter_mut().enumerate().map(prepare).collect::<Result<_, _>>();
        let error = match models.and_then(|models| attempt(models, &recipe)) {
            Err(error) if error.kind == ErrorKind::Refused => error,
            outcome => return outcome,
        };
        let before = recipe.clone();
        for (index, slot) in slots.iter_mut().enumerate() {
            slot.move_to_cpu(
                error.faults.iter().filter(|fault| fault.model == Some(index)),
                &mut recipe,
            );
        }
        if recipe == before {
            return Err(error);
        }
    }
}

/// One model, as it is placed so far.
struct Slot {
    frontend: Box<dyn Frontend>,
    imported: ImportedModel,
    /// The model with its samples, which is kept until its placement changes.
    prepared: Option<Model>,
}

impl Slot {
    fn prepare(&mut self, driver: Driver, index: usize, recipe: &Recipe) -> Result<Model> {
        if let Some(model) = &self.prepared {
            return Ok(model.clone());
        }
        if let Some(placement) = recipe.partitioned.get(&self.imported.name) {
            let Some(partitioned) = self
                .imported
                .partitioned(driver.toolchain, &*self.frontend, placement)?
            else {
                let message = "the model needs the CPU, and hexlift cannot partition a model of its format";
                return Err(Error::bad_input(
                    Code::Usage,
                    message,
                    "Leave out --allow-cpu to see what is refused.",
                ));
            };
            self.imported = partitioned;
        }
        let model = Model::new(driver, index, &self.imported, recipe)?;
        if let Some(split) = &model.split {
            let partitions = split.partition_count();
            driver.begin(&format!(
                "Compiling {partitions} partition(s), with {} node(s) on the CPU",
                split.cpu_nodes.len()
            ));
        }
        Ok(self.prepared.insert(model).clone())
    }

    /// Notes in the recipe the nodes that were refused. A model that was whole is first only partitioned.
    fn move_to_cpu<'a>(&mut self, faults: impl Iterator<Item = &'a Fault>, recipe: &mut Recipe) {
        for Fault { finding, .. } in faults {
            // No placement helps a model that cannot be verified.
            if matches!(finding.code, Code::ModelRandom | Code::VerificationNeedsData) {
                continue;
            }
            let Some(name) = &finding.node else { continue };
            let placement = recipe.partitioned.entry(self.imported.name.clone()).or_default();
            for node in self.imported.split.iter().flat_map(|split| split.npu_nodes_at(name)) {
                placement.insert(node.to_owned(), finding.reason().to_owned());
            }
            self.prepared = None;
        }
    }
}
