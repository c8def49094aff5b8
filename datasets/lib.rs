//! The images that are built into gantrain. `README.md` credits them.

/// A gzipped IDX file.
pub static FASHION_MNIST_IMAGES: &[u8] = include_bytes!("fashion-mnist/images-idx3-ubyte.gz");
/// A gzipped IDX file.
pub static FASHION_MNIST_LABELS: &[u8] = include_bytes!("fashion-mnist/labels-idx1-ubyte.gz");
