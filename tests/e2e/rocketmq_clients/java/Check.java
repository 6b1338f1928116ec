import java.util.Objects;
import java.util.concurrent.Callable;

/** Assertions, and waiting. */
class Check {
    /** Generous, since it is reached only when a scenario fails. */
    static final int PATIENCE_MS = 40_000;

    interface Action {
        void run() throws Exception;
    }

    static void that(boolean condition, String what) {
        if (!condition) throw new AssertionError("not so: " + what);
    }

    static void equal(String what, Object wanted, Object found) {
        if (!Objects.equals(wanted, found)) throw new AssertionError(what + ": wanted " + wanted + ", found " + found);
    }

    /** Waits until `probe` gives `wanted`. An exception from it counts as another answer. */
    static void becomes(String what, Object wanted, Callable<Object> probe) throws Exception {
        long deadline = System.currentTimeMillis() + PATIENCE_MS;
        while (true) {
            Object found;
            try {
                found = probe.call();
            } catch (Exception error) {
                found = error;
            }
            if (wanted.equals(found) || System.currentTimeMillis() > deadline) {
                equal(what, wanted, found);
                return;
            }
            Thread.sleep(100);
        }
    }

    /** Repeats `checks` until they pass. It is for those that a stall or a change of leader in their midst would fail. */
    static void eventually(Action checks) throws Exception {
        long deadline = System.currentTimeMillis() + PATIENCE_MS;
        while (true) {
            try {
                checks.run();
                return;
            } catch (AssertionError error) {
                if (System.currentTimeMillis() > deadline) throw error;
            }
            Thread.sleep(100);
        }
    }

    /** Asserts that `action` fails with one of the protocol's response `codes`, and returns the error's text. */
    static String refused(String what, Action action, int... codes) {
        String text = fails(what, action);
        for (int code : codes) {
            if (text.contains("CODE: " + code + " ")) return text;
        }
        throw new AssertionError(what + " failed with another code: " + text);
    }

    /** Asserts that `action` fails, and returns the text of the error and its causes. */
    static String fails(String what, Action action) {
        try {
            action.run();
        } catch (Exception error) {
            var text = new StringBuilder();
            for (Throwable cause = error; cause != null; cause = cause.getCause())
                text.append(cause).append('\n');
            return text.toString();
        }
        throw new AssertionError(what + " was not refused");
    }
}
