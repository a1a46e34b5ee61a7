//! The analysis of machine code, for any [`instruction_set::InstructionSet`].

mod discover;
mod eh_return;
pub mod epilogue;
mod faults;
mod flow;
pub mod instruction_set;
pub mod jump_table;
pub mod layout;
pub mod noreturn;
mod outermost;
pub mod padding;
mod repair;
pub mod state;
mod sweep;
pub mod trace;
pub mod trampolines;
mod unconfirmed;
pub mod value;

pub use discover::discover;
pub use eh_return::overwriting_calls;
pub use faults::faults;
pub use repair::repair;
pub use unconfirmed::References;
