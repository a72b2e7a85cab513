//! `--pc-sampling`: where the warps of one run are, and what they wait for, at even intervals.

use std::collections::BTreeMap;
use std::ffi::CStr;

use super::claim::Claim;
use super::code::{self, Address, Counts};
use super::settings::Cycles;
use super::{abi, check_cupti};
use crate::Result;
use crate::driver::Handle;
use crate::instrument::{Instrument, Module, Next};
use crate::launch::Launch;
use crate::library::text_of;

/// How many instructions each call returns. The rest wait in CUPTI's scratch memory.
const INSTRUCTIONS: usize = 4096;
/// CUPTI's default holds only about 5,500 instructions.
const SCRATCH_BYTES: u64 = 32 << 20;

pub struct Sampling {
    interval: Cycles,
    first_start: Option<Result>,
    session: Option<Session>,
}

/// The sampler, switched on for one run. CUPTI's threads write to the buffers until it is dropped.
struct Session {
    context: Handle,
    is_sampling: bool,
    reasons: BTreeMap<u32, String>,
    indexes: Vec<u32>,
    data: Box<abi::SamplingData>,
    sampled: Vec<abi::Sampled>,
    samples: Vec<abi::ReasonSamples>,
    _claim: Claim,
}

// SAFETY: it lives within one launch, on that launch's thread.
unsafe impl Send for Session {}

impl Sampling {
    pub fn new(interval: Cycles) -> Self {
        Self { interval, first_start: None, session: None }
    }
}

impl Instrument for Sampling {
    fn flag(&self) -> &'static str {
        "--pc-sampling"
    }

    fn module_loaded(&mut self, module: &Module) {
        code::keep(module.cubin);
    }

    fn refusal(&self) -> Option<String> {
        super::refusal(self.first_start.iter())
    }

    fn repeats(&mut self, _: &Launch) -> Result<bool> {
        check_cupti().map(|()| false)
    }

    fn before(&mut self, launch: &Launch, _: u32) -> Result {
        let started = Session::start(launch, self.interval).map(|session| self.session = Some(session));
        self.first_start.get_or_insert_with(|| started.clone());
        started
    }

    fn after(&mut self, _: &Launch, _: u32) -> Result<Next> {
        self.session.iter_mut().try_for_each(Session::stop).map(|()| Next::Done)
    }

    fn end(&mut self, launch: &Launch, is_complete: bool) -> Result {
        let Some(mut session) = self.session.take().filter(|_| is_complete) else { return Ok(()) };
        let (counts, [all, dropped]) = session.collect()?;
        drop(session);
        match (counts.is_empty(), all) {
            (true, 0) => Err("the kernel ended before any sample. Give a shorter --pc-interval".into()),
            (true, _) => Err("CUPTI tied no sample to the kernel's code. Give a shorter --pc-interval, \
                              and sample in a run without --metrics"
                .into()),
            (false, _) => {
                code::write(launch, &counts, dropped);
                Ok(())
            }
        }
    }
}

impl Session {
    fn start(launch: &Launch, interval: Cycles) -> Result<Self> {
        let (context, _claim) = (launch.context, Claim::take(launch)?);
        // SAFETY: the context is live.
        unsafe { abi::SamplingEnable { ctx: context, ..Default::default() }.call() }?;
        let mut it = Self {
            context,
            is_sampling: false,
            reasons: BTreeMap::new(),
            indexes: Vec::new(),
            data: Box::default(),
            sampled: Vec::new(),
            samples: Vec::new(),
            _claim,
        };
        it.learn_reasons()?;
        it.samples.resize(INSTRUCTIONS * it.indexes.len(), Default::default());
        let empty = |room: &mut [_]| abi::Sampled {
            size: size_of::<abi::Sampled>(),
            stallReason: room.as_mut_ptr(),
            ..Default::default()
        };
        it.sampled = it.samples.chunks_mut(it.indexes.len().max(1)).map(empty).collect();
        it.data.size = size_of::<abi::SamplingData>();
        (it.data.collectNumPcs, it.data.pPcData) = (it.sampled.len(), it.sampled.as_mut_ptr());
        let mut attributes = [
            (abi::SAMPLING_PERIOD, interval.power().into(), 0),
            (abi::STALL_REASONS, it.indexes.len() as u64, it.indexes.as_ptr() as u64),
            (abi::SCRATCH_BYTES, SCRATCH_BYTES, 0),
            (abi::COLLECTION_MODE, abi::CONTINUOUS.into(), 0),
            (abi::START_AND_STOP, 1, 0),
            (abi::DATA_BUFFER, (&raw mut *it.data) as u64, 0),
        ]
        .map(|(kind, a, b)| abi::Attribute {
            attributeType: kind,
            attributeStatus: 0,
            attributeData: [a, b, 0],
        });
        let config = abi::SamplingConfig {
            ctx: context,
            numAttributes: attributes.len(),
            pPCSamplingConfigurationInfo: attributes.as_mut_ptr(),
            ..Default::default()
        };
        // SAFETY: the buffers are on the heap, have room for every reason, and outlive the sampler.
        unsafe {
            config.call()?;
            abi::SamplingStart { ctx: context, ..Default::default() }.call()?;
        }
        it.is_sampling = true;
        Ok(it)
    }

    fn learn_reasons(&mut self) -> Result {
        let mut count = 0;
        // SAFETY: `count` is valid to write.
        unsafe { abi::ReasonCount { ctx: self.context, numStallReasons: &mut count, ..Default::default() }.call() }?;
        self.indexes.resize(count, 0);
        let mut names = vec![[0; abi::REASON_NAME_BYTES as usize]; count];
        let mut pointers: Vec<_> = names.iter_mut().map(|name| name.as_mut_ptr()).collect();
        let asked = abi::ReasonNames {
            ctx: self.context,
            numStallReasons: count,
            stallReasonIndex: self.indexes.as_mut_ptr(),
            stallReasons: pointers.as_mut_ptr(),
            ..Default::default()
        };
        // SAFETY: there is room for `count` of each, and each name has the room that the header asks for.
        unsafe { asked.call() }?;
        // The others are totals, or count some of the same samples again.
        let stall = |(&index, name): (&u32, &[u8; _])| {
            let (_, reason) = CStr::from_bytes_until_nul(name).ok()?.to_str().ok()?.split_once("_stalled_")?;
            (!reason.ends_with("_not_issued")).then(|| (index, reason.to_owned()))
        };
        self.reasons = self.indexes.iter().zip(&names).filter_map(stall).collect();
        Ok(())
    }

    fn stop(&mut self) -> Result {
        self.is_sampling = false;
        // SAFETY: the context is live.
        unsafe { abi::SamplingStop { ctx: self.context, ..Default::default() }.call() }.map(drop)
    }

    /// Also returns how many samples were taken, and how many of them dropped.
    fn collect(&mut self) -> Result<(BTreeMap<Address, Counts>, [u64; 2])> {
        let (mut counts, mut totals) = (BTreeMap::<Address, Counts>::new(), [0; 2]);
        // Stopping has filled the buffer once, and each call fills it with the next instructions.
        let mut has_more = self.data.remainingNumPcs > 0;
        loop {
            if self.data.hardwareBufferFull != 0 {
                return Err("the GPU's buffer of samples overflowed. Give a longer --pc-interval".into());
            }
            totals = [totals[0] + self.data.totalSamples, totals[1] + self.data.droppedSamples];
            let rooms = self.sampled.iter().zip(self.samples.chunks(self.indexes.len().max(1)));
            for (sampled, samples) in rooms.take(self.data.totalNumPcs) {
                // SAFETY: CUPTI gives a C string, which it shares with the kernel's other records.
                let function = unsafe { text_of(sampled.functionName) }.into();
                let address = Address { cubin: sampled.cubinCrc as u32, function, offset: sampled.pcOffset };
                let stalls = samples.iter().take(sampled.stallReasonCount).filter_map(|it| {
                    Some((self.reasons.get(&it.pcSamplingStallReasonIndex)?.clone(), u64::from(it.samples)))
                });
                counts.entry(address).or_default().stalls.extend(stalls);
            }
            if !has_more {
                return Ok((counts, totals));
            }
            let data = &raw mut *self.data;
            // SAFETY: it is the buffer that the sampler was given.
            unsafe { abi::SamplingGet { ctx: self.context, pcSamplingData: data, ..Default::default() }.call() }?;
            has_more = self.data.totalNumPcs > 0;
        }
    }
}

impl Drop for Session {
    fn drop(&mut self) {
        if self.is_sampling {
            _ = self.stop();
        }
        // SAFETY: the context is live, and so are the buffers, which this may write to once more.
        _ = unsafe { abi::SamplingDisable { ctx: self.context, ..Default::default() }.call() };
    }
}
