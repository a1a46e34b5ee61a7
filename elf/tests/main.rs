//! Reads handmade files of every class and byte order, files that the linker made, and damaged ones.

mod handmade;
mod limits;
mod linked;
mod sections;
