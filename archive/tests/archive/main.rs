mod damage;
mod lossless;
mod origins;
mod support;
