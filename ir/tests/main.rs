mod ir;
mod random;
