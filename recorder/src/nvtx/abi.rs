//! The forms in which NVTX hands over a name: bytes, wide characters, or a struct with more.

use std::ffi::{CStr, c_char, c_void};

use cuflow_format::Number;
use cuflow_format::live::{Attributes, NcclCall};

crate::layout::c_structs! {
    EventAttributes = "nvtxEventAttributes_t" {
        version: u16,
        size: u16,
        category: u32,
        colorType: i32,
        color: u32,
        payloadType: i32,
        reserved0: i32,
        payload: u64,
        messageType: i32,
        message: *const c_void,
    }
    ResourceAttributes = "nvtxResourceAttributes_t" {
        version: u16,
        size: u16,
        identifierType: i32,
        identifier: u64,
        messageType: i32,
        message: *const c_void,
    }
    ModuleInfo = "nvtxExtModuleInfo_t" {
        nvtxVer: u16,
        structSize: u16,
        moduleId: u16,
        compatId: u16,
        segmentsCount: usize,
        segments: *const ModuleSegment,
    }
    ModuleSegment = "nvtxExtModuleSegment_t" {
        segmentId: usize,
        slotCount: usize,
        functionSlots: *mut *const c_void,
    }
    PayloadData = "nvtxPayloadData_t" {
        schemaId: u64,
        size: usize,
        payload: *const c_void,
    }
    SchemaAttributes = "nvtxPayloadSchemaAttr_t" {
        fieldMask: u64,
        name: Ascii,
        _type: u64,
        flags: u64,
        entries: *const SchemaEntry,
        numEntries: usize,
        payloadStaticSize: usize,
        packAlign: usize,
        schemaId: u64,
    }
    SchemaEntry = "nvtxPayloadSchemaEntry_t" {
        flags: u64,
        _type: u64,
        name: Ascii,
        description: Ascii,
        arrayOrUnionDetail: u64,
        offset: u64,
        semantics: *const c_void,
        reserved: *const c_void,
    }
}

/// The `payloadType` of an event whose `payload` points at `reserved0` of [`PayloadData`].
const STRUCTURED: u32 = 0xDFBD_0009;

/// A registered string's handle points at one of these, which lives for ever, in forked children too.
pub struct Registered(pub &'static [u8]);

/// Safe to read because only NVTX's callers make one, and they promise null or a valid value.
pub trait Message: Copy {
    fn read<T>(self, body: impl FnOnce(&[u8], Attributes) -> T) -> T;

    #[inline(always)]
    fn nccl_call(self) -> Option<NcclCall> {
        None
    }
}

#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct Ascii(*const c_char);

impl From<&'static CStr> for Ascii {
    fn from(text: &'static CStr) -> Self {
        Self(text.as_ptr())
    }
}

impl Message for Ascii {
    #[inline(always)]
    fn read<T>(self, body: impl FnOnce(&[u8], Attributes) -> T) -> T {
        // SAFETY: it is not null, so it is a C string that outlives the NVTX call.
        let text = if self.0.is_null() { c"" } else { unsafe { CStr::from_ptr(self.0) } };
        body(text.to_bytes(), Attributes::default())
    }
}

#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct Wide(*const libc::wchar_t);

impl Wide {
    fn to_utf8(self) -> String {
        if self.0.is_null() {
            return String::new();
        }
        // SAFETY: it is a wide C string that outlives the NVTX call.
        let units = unsafe { std::slice::from_raw_parts(self.0.cast::<u32>(), libc::wcslen(self.0)) };
        units.iter().map(|&unit| char::from_u32(unit).unwrap_or(char::REPLACEMENT_CHARACTER)).collect()
    }
}

impl Message for Wide {
    fn read<T>(self, body: impl FnOnce(&[u8], Attributes) -> T) -> T {
        body(self.to_utf8().as_bytes(), Attributes::default())
    }
}

#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct Attributed(*const EventAttributes);

impl Attributed {
    pub fn first_payload(self) -> Option<PayloadData> {
        // SAFETY: it is null or a whole struct, whose type and count say that it points at a payload.
        unsafe {
            let event = self.0.as_ref().filter(|it| it.payloadType as u32 == STRUCTURED && it.reserved0 > 0)?;
            (event.payload as *const PayloadData).as_ref().copied()
        }
    }
}

impl Message for Attributed {
    #[inline(always)]
    fn read<T>(self, body: impl FnOnce(&[u8], Attributes) -> T) -> T {
        // SAFETY: it is null or a whole struct. No version was ever smaller, and clients often leave `size` unset.
        let Some(event) = (unsafe { self.0.as_ref() }) else { return body(b"", Attributes::default()) };
        let bits = event.payload;
        let payload = match event.payloadType {
            1 => Some(Number::Uint(bits)),
            2 => Some(Number::Int(bits as i64)),
            3 => Some(Number::Float(f64::from_bits(bits))),
            4 => Some(Number::Uint((bits as u32).into())),
            5 => Some(Number::Int((bits as i32).into())),
            6 => Some(Number::Float(f32::from_bits(bits as u32).into())),
            _ => None,
        };
        let color = (event.colorType == 1).then_some(event.color);
        Typed(event.messageType, event.message)
            .read(|text, _| body(text, Attributes { category: event.category, color, payload }))
    }
}

/// A `nvtxMessageType_t` and its value.
#[derive(Clone, Copy)]
pub struct Typed(i32, *const c_void);

impl ResourceAttributes {
    pub fn name(&self) -> Typed {
        Typed(self.messageType, self.message)
    }
}

impl Message for Typed {
    #[inline(always)]
    fn read<T>(self, body: impl FnOnce(&[u8], Attributes) -> T) -> T {
        let wide;
        let text = match self {
            Self(1, ascii) => return Ascii(ascii.cast()).read(body),
            Self(2, units) => {
                wide = Wide(units.cast()).to_utf8();
                wide.as_bytes()
            }
            // SAFETY: a handle is null or came from `names::register`.
            Self(3, handle) => unsafe { handle.cast::<Registered>().as_ref() }.map_or(&[][..], |string| string.0),
            _ => &[],
        };
        body(text, Attributes::default())
    }
}
