//! What stands in for `device` in a build without wgpu. Neither type can have a value.

#![expect(missing_docs, reason = "the real ones have them")]

use crate::{Error, Kind, Layout, Place, Program, Result, Room};

pub enum Adapter {}

impl Adapter {
    pub fn find() -> Result<Self> {
        Err(Error::NotBuilt)
    }

    pub fn name(&self) -> String {
        match *self {}
    }

    pub fn kind(&self) -> Kind {
        match *self {}
    }

    pub fn open(&self, _: &Layout, _: Room, _: Room) -> Result<Device> {
        match *self {}
    }
}

pub enum Device {}

impl Device {
    pub fn write(&mut self, _: Place, _: &[u8]) -> Result<()> {
        match *self {}
    }

    pub fn forget(&mut self) -> Result<()> {
        match *self {}
    }

    pub fn add(&mut self, _: &mut Program) -> Result<()> {
        match *self {}
    }

    pub fn submit(&mut self) -> Result<()> {
        match *self {}
    }

    pub fn collect(&mut self, _: impl FnOnce(&[f32])) -> Result<u32> {
        match *self {}
    }
}
