//! The options that the golden cases of pix2pix and CycleGAN share.

use serde_json::Value;

use crate::golden::renamed;

pub fn translate(own: &[(&str, &str)], key: &str, value: &Value) -> Option<Vec<String>> {
    let shared = [
        ("netG", "model.generator"),
        ("netD", "model.discriminator"),
        ("n_layers_D", "model.discriminator_layers"),
        ("ngf", "model.ngf"),
        ("ndf", "model.ndf"),
        ("input_nc", "model.input_channels"),
        ("output_nc", "model.output_channels"),
        ("norm", "model.norm"),
        ("gan_mode", "loss.gan_mode"),
        ("batch_size", "train.batch_size"),
        ("lr", "optimizer.learning_rate"),
        ("beta1", "optimizer.beta1"),
        ("beta2", "optimizer.beta2"),
        ("adam_eps", "optimizer.epsilon"),
    ];
    match key {
        "no_dropout" => (value == true).then(|| vec!["model.dropout=false".to_owned()]),
        // The inputs' shapes say the same.
        "height" | "width" => Some(Vec::new()),
        _ => renamed(&[&shared, own].concat(), key, value),
    }
}
