//! Numbered images, wherever they are kept.

use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Context, Result};
use gantrain_host::HostMemory;
use gantrain_image::{DecodedImage, Read, Visitor, Workspace};

use super::checksums::OnDisk;

pub trait Source: Send + Sync {
    fn len(&self) -> usize;

    /// A checksum that stays the same wherever the source is moved.
    fn checksum(&self) -> u32;

    /// An image's name, for messages.
    fn name(&self, index: usize) -> String;

    /// A relative path for writing the image under another folder.
    fn relative(&self, index: usize) -> PathBuf {
        format!("{index:06}").into()
    }

    /// Whether reading an image again costs much more than keeping a small copy.
    fn is_slow(&self) -> bool {
        false
    }

    /// Whether an image may have more than 8 bits, as far as is known without decoding it.
    fn may_be_deep(&self, _index: usize) -> bool {
        false
    }

    /// A doubt about how the files were listed.
    fn warning(&self) -> Option<String> {
        None
    }

    /// The underlying images, unless they are in memory and under [`Self::checksum`].
    fn on_disk(&self) -> Option<&dyn OnDisk> {
        None
    }

    /// The memory that reading most of the images takes, leaving out those that take over `most`.
    fn usual_need(&self, workspace: Workspace, most: u64) -> u64;

    /// Decodes an image and passes it to `visit`, unless that takes more memory than `allowance`.
    fn read(
        &self,
        index: usize,
        workspace: Workspace,
        allowance: u64,
        visit: Visitor,
    ) -> Result<Read>;

    /// Decodes an image on the training thread, within the budget. A damaged one is passed over.
    fn look(
        &self,
        index: usize,
        host: &dyn HostMemory,
        visit: &mut dyn FnMut(&DecodedImage),
    ) -> Result<()> {
        let mut allowance = 0;
        let mut visit = |image: DecodedImage| {
            visit(&image);
            Ok(Read::Done)
        };
        while let lack @ Read::Needs(_) = self.read(index, &|_, _| 0, allowance, &mut visit)? {
            lack.reserve(&mut allowance, &mut [], host)
                .with_context(|| format!("decoding {}", self.name(index)))?;
        }
        Ok(())
    }
}

/// Some of a source's images, in another order.
pub struct Selection {
    pub source: Arc<dyn Source>,
    pub indices: Vec<u32>,
}

impl Source for Selection {
    fn len(&self) -> usize {
        self.indices.len()
    }

    fn checksum(&self) -> u32 {
        let mut crc = flate2::Crc::new();
        self.indices.iter().for_each(|index| crc.update(&index.to_le_bytes()));
        crc.sum() ^ self.source.checksum()
    }

    fn name(&self, index: usize) -> String {
        self.source.name(self.indices[index] as usize)
    }

    fn relative(&self, index: usize) -> PathBuf {
        self.source.relative(self.indices[index] as usize)
    }

    fn may_be_deep(&self, index: usize) -> bool {
        self.source.may_be_deep(self.indices[index] as usize)
    }

    fn warning(&self) -> Option<String> {
        self.source.warning()
    }

    fn on_disk(&self) -> Option<&dyn OnDisk> {
        self.source.on_disk()
    }

    fn usual_need(&self, workspace: Workspace, most: u64) -> u64 {
        self.source.usual_need(workspace, most)
    }

    fn read(
        &self,
        index: usize,
        workspace: Workspace,
        allowance: u64,
        visit: Visitor,
    ) -> Result<Read> {
        self.source.read(self.indices[index] as usize, workspace, allowance, visit)
    }
}
