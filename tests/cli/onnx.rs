//! `gantrain export --format onnx`. `scripts/check-onnx` runs the models in ONNX Runtime.

use safetensors::SafeTensors;

use crate::support::{Project, TINY, preset};

#[test]
fn each_recipe_has_its_inputs_and_a_free_size_where_its_network_allows() {
    let image = "float32[batch, 1, height, width]";
    for (name, inputs, output) in [
        ("quickstart", &["latent: float32[batch, 64]"][..], "float32[batch, 1, 32, 32]"),
        ("stylegan2-small", &["latent: float32[batch, 64]"], "float32[batch, 1, 32, 32]"),
        ("pix2pix-small", &[&format!("image: {image}")], image),
        ("cyclegan-small", &[&format!("image: {image}")], image),
        ("hisd-small", &["image: ", "latent: ", "attribute: int64[batch]"], image),
        ("lofgan-small", &["image_0", "image_1", "image_2", "base: int64", "shares: "], image),
        ("ddpm-small", &[&format!("sample: {image}"), "timestep: int64[batch]"], image),
    ] {
        let ran = preset(name).run("export run.toml --out g.onnx --memory 1G").exits(0);
        assert_eq!(ran.output.matches("  input  ").count(), inputs.len(), "{}", ran.output);
        assert_eq!(
            ran.output.contains("multiples of"),
            ["lofgan-small", "ddpm-small"].contains(&name)
        );
        inputs.iter().fold(ran, |ran, input| ran.says(input)).says(&format!("output: {output}"));
    }
}

#[test]
fn a_model_holds_the_ema_and_replaces_only_a_model_of_ours() {
    let project = Project::new(TINY);
    project.run("run.toml --steps 2").exits(0);
    for _ in 0..2 {
        project.run("export runs/run --format onnx --example e.safetensors").exits(0);
    }
    let model = std::fs::read(project.path("runs/run/export/step-00000002.onnx")).unwrap();
    let weights = project.weights("runs/run", 2);
    let holds = |name: &str| {
        let values = SafeTensors::deserialize(&weights).unwrap().tensor(name).unwrap().data();
        model.windows(values.len()).any(|own| own == values)
    };
    assert!(holds("ema.gen.4x4.Conv.weight") && !holds("gen.4x4.Conv.weight"));

    project.run("export runs/run --format onnx --out run.toml").exits(2).says("overwritten");
    project.run("export runs/run --out g.onnx --example run.toml").exits(2).says("overwritten");
    project.run("export runs/run --out g.onnx --reverse").exits(2).says("only CycleGAN");
    project.run("export runs/run --seed 3").exits(2).says("--format onnx");
    assert!(project.read("run.toml") == TINY && !project.path("g.onnx").exists());
}
