//! The analysis of machine code, for any [`instruction_set::InstructionSet`].

mod computed_jumps;
mod discover;
mod eh_return;
pub mod epilogue;
mod faults;
mod fibers;
mod first_functions;
mod flow;
mod haskell;
pub mod instruction_set;
pub mod jump_table;
pub mod layout;
pub mod noreturn;
mod outermost;
pub mod padding;
mod repair;
mod spared;
mod stale;
pub mod state;
mod sweep;
pub mod trace;
pub mod trampolines;
mod unconfirmed;
mod undescribed;
pub mod value;
pub mod withdraw;

pub use discover::discover;
pub use eh_return::overwriting_calls;
pub use faults::faults;
pub use haskell::haskell_code;
pub use repair::repair;
pub use stale::stale_debug_frame;
pub use unconfirmed::References;
