//! Saving a sharded state. The leader writes the usual files, and asks for each tensor that it lacks.

use anyhow::{Context, Result};
use gantrain_device::{Device, Dims, HostTensor, SavedTensor};
use gantrain_engine::State;

use super::store::{FIRST_MOMENT, SECOND_MOMENT};

/// A tensor's owner and its name in the checkpoint, or `None` when the leader needs no more.
type Request = Option<(usize, String)>;

fn ask(device: &Device, request: Request) -> Result<Request> {
    let ranks = device.ranks();
    Ok(ranks.patiently(|| ranks.all_gather("tensor", &request))?.remove(0))
}

/// Brings another rank's tensor to the leader's host.
pub fn fetch(name: &str, owner: usize, dims: Dims, device: &Device) -> Result<HostTensor> {
    let mut values = device.zeros_on_host(dims)?;
    ask(device, Some((owner, name.to_owned())))?;
    device.receive_on_leader(owner, &mut values)?;
    Ok(values)
}

/// The leader calls this after saving, whether or not that worked.
pub fn dismiss(device: &Device) -> Result<()> {
    ask(device, None).map(drop)
}

/// The other ranks call this meanwhile. `fetch` must not give up while memory may still return.
pub fn serve(
    state: &State,
    device: &Device,
    fetch: &mut dyn FnMut(&SavedTensor) -> Result<HostTensor>,
) -> Result<()> {
    while let Some((owner, name)) = ask(device, None)? {
        let moments = |prefix| state.moments.get(name.strip_prefix(prefix)?);
        let tensor = (state.weights.get(&name).map(|entry| &entry.tensor))
            .or_else(|| moments(FIRST_MOMENT)?.first.as_ref())
            .or_else(|| Some(&moments(SECOND_MOMENT)?.second));
        let own = || fetch(tensor.with_context(|| format!("this rank has no `{name}`"))?);
        let values = (owner == device.rank().index).then(own).transpose()?;
        device.ranks().send_to_leader(owner, values.as_ref().map_or(&[], HostTensor::bytes))?;
    }
    Ok(())
}
