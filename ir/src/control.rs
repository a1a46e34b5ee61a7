//! Structured control flow.

use super::{Block, Builder, Cond, Int, IntoInt, Terminator};

/// A jump target, for control flow that the structured forms can't express.
#[derive(Clone, Copy)]
pub struct Label<'f> {
    b: &'f Builder<'f>,
    block: Block,
}

impl Label<'_> {
    /// Puts the label here. Each label is placed once.
    pub fn place(self) {
        self.b.enter(self.block);
    }

    pub fn jump(self) {
        self.b.terminate(Terminator::Jump(self.block));
    }

    pub fn jump_if(self, condition: Cond) {
        let next = self.b.label();
        condition.branch(self.b, self.block, next.block);
        next.place();
    }
}

/// A named block, which code at any depth within it can leave.
#[derive(Clone, Copy)]
pub struct BlockScope<'f> {
    end: Label<'f>,
}

impl BlockScope<'_> {
    pub fn break_(self) {
        self.end.jump();
    }

    pub fn break_if(self, condition: Cond) {
        self.end.jump_if(condition);
    }
}

#[derive(Clone, Copy)]
pub struct Loop<'f> {
    next: Label<'f>,
    end: Label<'f>,
}

impl Loop<'_> {
    pub fn break_(self) {
        self.end.jump();
    }

    pub fn break_if(self, condition: Cond) {
        self.end.jump_if(condition);
    }

    pub fn continue_(self) {
        self.next.jump();
    }

    pub fn continue_if(self, condition: Cond) {
        self.next.jump_if(condition);
    }
}

/// A switch statement. Cases are tested in the order written, so put the most common first.
#[derive(Clone, Copy)]
pub struct Switch<'f> {
    value: Int<'f>,
    end: Label<'f>,
}

impl<'f> Switch<'f> {
    pub fn case(self, value: impl IntoInt<'f>, body: impl FnOnce()) {
        self.when(self.value.eq(value), body);
    }

    /// A case with any condition.
    pub fn when(self, condition: Cond, body: impl FnOnce()) {
        self.end.b.if_(condition, || {
            body();
            self.end.jump();
        });
    }
}

impl<'f> Builder<'f> {
    pub fn label(&'f self) -> Label<'f> {
        Label { b: self, block: self.new_block() }
    }

    pub fn if_(&'f self, condition: Cond, then: impl FnOnce()) {
        self.block(|scope| {
            scope.break_if(!condition);
            then();
        });
    }

    pub fn if_else(&'f self, condition: Cond, then: impl FnOnce(), otherwise: impl FnOnce()) {
        self.block(|scope| {
            self.if_(condition, || {
                then();
                scope.break_();
            });
            otherwise();
        });
    }

    pub fn ret_if(&'f self, condition: Cond, result: impl IntoInt<'f>) {
        self.if_(condition, || self.ret(result.into_int(self)));
    }

    pub fn select(
        &'f self,
        condition: Cond,
        then: impl IntoInt<'f>,
        otherwise: impl IntoInt<'f>,
    ) -> Int<'f> {
        let result = self.var(otherwise);
        self.if_(condition, || result.set(then));
        result.get()
    }

    pub fn block<R>(&'f self, body: impl FnOnce(BlockScope<'f>) -> R) -> R {
        let end = self.label();
        let result = body(BlockScope { end });
        end.place();
        result
    }

    /// Emits a loop that repeats until something breaks out of it.
    pub fn loop_(&'f self, body: impl FnOnce(Loop<'f>)) {
        let (next, end) = (self.label(), self.label());
        next.place();
        body(Loop { next, end });
        next.jump();
        end.place();
    }

    /// Emits a loop over `start..end`. The verifier checks every iteration.
    pub fn for_range(
        &'f self,
        start: impl IntoInt<'f>,
        end: impl IntoInt<'f>,
        body: impl FnOnce(Int<'f>, Loop<'f>),
    ) {
        let (index, limit) = (self.var(start), self.int(end));
        self.if_(index.lt(limit), || {
            self.loop_(|turns| {
                let next = self.label();
                body(index.get(), Loop { next, ..turns });
                next.place();
                index.set(index + 1);
                turns.break_if(index.ge(limit));
            });
        });
    }

    /// Emits a switch on `value`. Any code that `cases` emits after its last case is the default.
    pub fn switch(&'f self, value: impl IntoInt<'f>, cases: impl FnOnce(Switch<'f>)) {
        let value = self.int(value);
        self.block(|scope| cases(Switch { value, end: scope.end }));
    }
}
