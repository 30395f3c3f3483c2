//! The table of passes, and the options that refer to it.

use std::collections::BTreeSet;

use hexlift_compiler::{PASSES, PassOptions, Target, errata, optimize, rewrite_names};
use hexlift_diag::Code;
use hexlift_target::{SdkVersion, Soc};

use crate::{
    blocks,
    models::{Seeded, import, optimized},
};

fn names(names: &[&str]) -> BTreeSet<String> {
    names.iter().map(|&name| name.to_owned()).collect()
}

#[test]
fn no_two_passes_or_errata_have_one_name() {
    assert_eq!(
        BTreeSet::from_iter(PASSES.iter().map(|pass| pass.name)).len(),
        PASSES.len()
    );
    assert_eq!(
        BTreeSet::from_iter(errata().map(|erratum| erratum.name)).len(),
        errata().count()
    );
}

#[test]
fn the_graph_is_dumped_after_the_passes_that_are_named() {
    let model = blocks::feed_forward();
    let last = PASSES.last().unwrap().name;
    let options = PassOptions {
        dump_after: names(&[last, "simplify"]),
        ..PassOptions::default()
    };
    let dumped = optimize(&import(&model), &options);
    let [early, late] = dumped.dumps() else {
        panic!("{:?}", dumped.dumps())
    };
    assert_eq!([early.pass, late.pass], ["simplify", last]);
    assert!(
        early.text.contains("Gelu") && early.text.contains("MatMul"),
        "{}",
        early.text
    );
    assert!(
        late.text.contains("Linear") && !late.text.contains("MatMul"),
        "{}",
        late.text
    );
    assert_eq!(dumped.to_string(), optimized(&model).to_string());
}

#[test]
fn unknown_names_are_usage_errors() {
    let mut known = rewrite_names();
    known.extend(errata().map(|erratum| erratum.name));
    let passes = Vec::from_iter(PASSES.iter().map(|pass| pass.name));
    PassOptions {
        disabled: names(&known),
        dump_after: names(&passes),
        ..PassOptions::default()
    }
    .check_names()
    .unwrap();

    let rule = PassOptions {
        disabled: names(&["fuse-nrom"]),
        ..PassOptions::default()
    };
    let pass = PassOptions {
        dump_after: names(&["fuse-norm"]),
        ..PassOptions::default()
    };
    for (options, suggested) in [(rule, "`fuse-norm`"), (pass, "simplify")] {
        let error = options.check_names().unwrap_err();
        assert_eq!(error.code(), Code::Usage);
        assert!(error.findings[0].fix.contains(suggested), "{error}");
    }
}

#[test]
fn a_workaround_that_is_switched_off_leaves_the_npus_own_operator() {
    let mut g = Seeded::new(0);
    let x = g.live(&[2, 8]);
    let y = g.op("LogSoftmax", [&x]);
    g.output("y", &y);
    for (disabled, is_native) in [(names(&[]), false), (names(&["wide-log-softmax"]), true)] {
        let plan = optimize(
            &import(&g),
            &PassOptions {
                disabled,
                ..PassOptions::default()
            },
        )
        .in_fp16()
        .lower();
        assert_eq!(plan.refusals, []);
        assert_eq!(plan.nodes.iter().any(|node| node.op_type == "LogSoftmax"), is_native);
    }
}

#[test]
fn a_required_rule_that_cannot_be_built_refuses_its_node() {
    let mut g = Seeded::new(0);
    let x = g.live(&[1, 1, 2]);
    let pool = g
        .node("MaxPool", [&x])
        .named("pool")
        .attr("kernel_shape", [2])
        .attr("dilations", [3]);
    let y = pool.attr("pads", [1, 1]).finish();
    g.output("y", &y);
    let refusals = optimized(&g).in_fp16().lower().refusals;
    assert_eq!(refusals[0].message, "node `pool` (MaxPool): a window sees only padding");
}

#[test]
fn targets_that_optimize_alike_get_the_same_graph() {
    let imported = import(&blocks::masked_attention());
    let graph_for = |target| {
        optimize(
            &imported,
            &PassOptions {
                target,
                ..PassOptions::default()
            },
        )
        .to_string()
    };
    for part in ["QCS6490", "SM8650", "SM8850"] {
        let target = Target {
            soc: Some(Soc::find(part).unwrap()),
            sdk: Some(SdkVersion::new(2, 51, 0)),
        };
        assert!(target.optimizes_like(&Target::default()));
        assert_eq!(graph_for(target), graph_for(Target::default()));
    }
}
