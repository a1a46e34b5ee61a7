import java.lang.invoke.MethodHandle;
import java.lang.invoke.MethodHandles;
import java.lang.invoke.MethodType;
import java.util.Random;
import java.util.function.IntUnaryOperator;
import java.util.stream.Collectors;

/** Oracle SEED COUNT: takes random chains of calls, and at the end of each prints its stack and yields. */
public class Oracle {
    static final StackWalker WALKER = StackWalker.getInstance(StackWalker.Option.SHOW_HIDDEN_FRAMES);
    static final MethodHandle HANDLE = handle();
    static final IntUnaryOperator[] OPERATORS = {Oracle::next, depth -> next(depth) + 1, new Virtual()};
    static final StringBuilder PRINTED = new StringBuilder();
    static Random random;

    static class Virtual implements IntUnaryOperator {
        public int applyAsInt(int depth) {
            return next(depth) * 2;
        }
    }

    static MethodHandle handle() {
        try {
            return MethodHandles.lookup().findStatic(Oracle.class, "next", MethodType.methodType(int.class, int.class));
        } catch (ReflectiveOperationException error) {
            throw new AssertionError(error);
        }
    }

    static String describe(StackWalker.StackFrame frame) {
        String name = frame.getClassName().replaceAll("(?<=Lambda)\\$\\d+(?=/)|/0x.*", "");
        return name + "." + frame.getMethodName() + ":" + Math.max(0, frame.getLineNumber());
    }

    static String stack() {
        return WALKER.walk(frames -> frames.skip(1).map(Oracle::describe).collect(Collectors.joining(" ")));
    }

    static int probe() {
        // Both calls are on one line, so that the two stacks are equal.
        PRINTED.append(stack()).append('\n'); Thread.yield();
        return 1;
    }

    static synchronized int locked(int depth) {
        return next(depth) + 3;
    }

    static int manyArguments(long a, long b, long c, long d, long e, long f, long g, double h, int depth) {
        return next(depth) + (int) (a + b + c + d + e + f + g + h);
    }

    static int inHandler(int depth) {
        try {
            return 1 / (depth - depth);
        } catch (ArithmeticException error) {
            return next(depth);
        }
    }

    static int gr\u00f6\u00dfe\ud801\udc00(int depth) {
        return next(depth) - 1;
    }

    static int indirect(int depth, boolean isReflective) {
        try {
            if (isReflective) {
                return (int) Oracle.class.getDeclaredMethod("next", int.class).invoke(null, depth);
            }
            return (int) HANDLE.invokeExact(depth);
        } catch (Throwable error) {
            throw new AssertionError(error);
        }
    }

    static int next(int depth) {
        if (depth-- == 0) {
            return probe();
        }
        return switch (random.nextInt(7)) {
            case 0 -> locked(depth);
            case 1 -> manyArguments(1, 2, 3, 4, 5, 6, 7, 8, depth);
            case 2 -> inHandler(depth);
            case 3 -> gr\u00f6\u00dfe\ud801\udc00(depth);
            case 4 -> indirect(depth, random.nextBoolean());
            default -> OPERATORS[random.nextInt(OPERATORS.length)].applyAsInt(depth);
        };
    }

    public static void main(String[] arguments) throws Exception {
        random = new Random(Long.parseLong(arguments[0]));
        for (int turn = 0; turn < Integer.parseInt(arguments[1]); turn++) {
            next(random.nextInt(10));
            // Until the profiler has its tables, each stack is copied, and too many copies would be dropped.
            Thread.sleep(turn < 3 ? 400 : 0, turn < 3 ? 0 : 1);
        }
        System.out.write(PRINTED.toString().getBytes("UTF-8"));
        System.out.flush();
    }
}
