//! Only one process at a time can use a GPU's counters.
//!
//! If sampling starts while another has them, CUPTI fails for good, and the GPU work that it holds is lost. So we ask
//! first, and recorded processes keep each other out from then on.

use std::io::ErrorKind;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixDatagram};

use super::abi;
use crate::Result;
use crate::driver::cu;
use crate::launch::Launch;

pub struct Claim {
    /// Its name is the lock. That needs no folder in common, and goes with the process.
    _socket: Option<UnixDatagram>,
    /// Which counters are to be had.
    pub availability: Vec<u8>,
}

impl Claim {
    pub fn take(launch: &Launch) -> Result<Self> {
        let mut uuid = [0; 16];
        // SAFETY: a UUID has that size.
        unsafe { cu!(device_uuid(&mut uuid, launch.device)) }?;
        let name = SocketAddr::from_abstract_name(format!("cuflow-counters-{:032x}", u128::from_be_bytes(uuid)));
        let _socket = match name.and_then(|name| UnixDatagram::bind_addr(&name)) {
            Err(error) if error.kind() == ErrorKind::AddrInUse => {
                return Err("another recorded process has the GPU's counters. Measure in only one on each GPU".into());
            }
            socket => socket.ok(),
        };
        // SAFETY: the context is live, and the image has the size that CUPTI asked for.
        unsafe {
            abi::Initialize::default().call()?;
            let sized = abi::Availability { ctx: launch.context, ..Default::default() }.call()?;
            let mut availability = vec![0; sized.counterAvailabilityImageSize];
            abi::Availability { pCounterAvailabilityImage: availability.as_mut_ptr(), ..sized }.call()?;
            Ok(Self { _socket, availability })
        }
    }
}
