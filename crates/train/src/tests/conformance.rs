//! The conformance check passes the built-in recipes, and catches each kind of fault.

use std::cell::Cell;
use std::rc::Rc;

use gantrain_data::BatchRequest;
use gantrain_graph::nn::{VarBuilder, conv2d};
use gantrain_graph::{Adam, ModelSpec, Step, Tensor, Update};
use gantrain_recipe::{
    Batch, GeneratorInfo, Recipe, Registry, SampleRequest, SchedulePoint, Stage,
};

use super::*;
use crate::check_recipe;

#[test]
fn built_in_recipes_conform() {
    in_own_process(|| {
        let precise = ["train.precision=f64"];
        check_recipe(&|| Ok(tiny(&precise))).unwrap();
        check_recipe(&|| Ok(tiny(&[&precise[..], &LEAST_SQUARES].concat()))).unwrap();
        for index in 0..OTHERS.len() {
            check_recipe(&|| Ok(others(&precise).nth(index).unwrap())).unwrap();
        }
    });
}

#[derive(Clone)]
struct Faulty {
    fault: String,
    calls: Rc<Cell<u64>>,
    first_step: Rc<Cell<Option<u64>>>,
    step: u64,
}

impl Faulty {
    fn network(&self) -> (VarBuilder, gantrain_graph::nn::Conv2d) {
        let vb = VarBuilder::new();
        let conv = conv2d(1, 1, 1).build(vb.pp("net"));
        (vb, conv)
    }
}

impl Recipe for Faulty {
    fn describe(&self) -> String {
        String::new()
    }

    fn total_images(&self, _: u64) -> u64 {
        1000
    }

    fn stage(&self, at: SchedulePoint) -> Box<dyn Stage + '_> {
        Box::new(Self { step: at.steps_taken, ..self.clone() })
    }
}

impl Stage for Faulty {
    fn spec(&self) -> ModelSpec {
        ModelSpec::new(&self.network().0, &[Update::new("net", "net.", Adam::new(0.1, 0.0, 0.9))])
    }

    fn request(&self) -> BatchRequest {
        BatchRequest::square(3, 1, 4)
    }

    fn step(&self, step: &mut Step, batch: &Batch) {
        self.first_step.set(self.first_step.get().or(Some(self.step)));
        let own = self.clone();
        let target = Tensor::from_fn([1; 3], move |_, _| match &*own.fault {
            "counts" => own.calls.replace(own.calls.get() + 1) as f64,
            "allocates" => f64::from(std::hint::black_box(vec![1u8; 4 << 20])[0]),
            "remembers" => own.first_step.get().unwrap() as f64,
            _ => 1.0,
        });
        step.minimize("loss", (batch.images().apply(&self.network().1) - target).square());
        step.optimize("net");
    }

    fn generator(&self) -> GeneratorInfo {
        GeneratorInfo::from_noise("net.", 1)
    }

    fn generate(&self, request: &SampleRequest) -> Tensor {
        request.noise([1, 4, 4], 0).apply(&self.network().1)
    }
}

#[test]
fn each_kind_of_fault_is_caught() {
    let read = |document: &mut Document| {
        let fault = document.get("model.fault", String::new())?;
        Ok(Faulty { fault, calls: Rc::default(), first_step: Rc::default(), step: 0 })
    };
    let registry = Registry::default().with("faulty", read, 3);
    let check = |fault: &str| {
        let text = format!(
            "recipe = 'faulty'\nmodel.fault = '{fault}'\ndata.path = 'synthetic'\ntrain.precision = 'f64'"
        );
        check_recipe(&|| Experiment::read(&registry, Document::parse(Path::new(""), &text, &[])?))
    };
    in_own_process(|| {
        check("").unwrap();
        for (fault, words) in
            [("counts", "differs by"), ("allocates", "more memory"), ("remembers", "a resumed run")]
        {
            let error = format!("{:#}", check(fault).unwrap_err());
            assert!(error.contains(words), "{fault}: {error}");
        }
    });
}
