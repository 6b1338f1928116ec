import java.io.BufferedReader;
import java.io.InputStreamReader;
import java.io.PrintStream;
import java.io.PrintWriter;
import java.io.StringWriter;
import java.lang.reflect.InvocationTargetException;
import java.net.URLEncoder;
import java.nio.charset.StandardCharsets;
import java.util.Map;
import java.util.concurrent.ConcurrentHashMap;
import java.util.concurrent.Executors;

/**
 * Runs scenarios side by side until stdin ends. A scenario is a static method that takes a Scene.
 *
 * <p>It reads "NAME Class.method HEADER" to start one, and "NAME" to let one go on from Scene.meet. It writes
 * "NAME EVENT TEXT", where the event is "met", "passed" or "failed".
 */
public class Main {
    private static final int AT_ONCE = 20;
    private static final PrintStream EVENTS = System.out;

    public static void main(String[] arguments) throws Exception {
        System.setOut(Mqadmin.capturing(System.err));
        var pool = Executors.newFixedThreadPool(AT_ONCE);
        Map<String, Scene> scenes = new ConcurrentHashMap<>();
        var input = new BufferedReader(new InputStreamReader(System.in));
        for (String line; (line = input.readLine()) != null; ) {
            String[] words = line.split(" ");
            if (words.length == 1) {
                scenes.get(line).goOn();
            } else {
                var scene = new Scene(words[0], words[2].equals("binary"));
                scenes.put(scene.name, scene);
                pool.execute(() -> run(scene, words[1].split("\\.")));
            }
        }
        Runtime.getRuntime().halt(0);
    }

    static void report(String name, String event, String text) {
        EVENTS.println(name + " " + event + " " + URLEncoder.encode(text, StandardCharsets.UTF_8));
    }

    private static void run(Scene scene, String[] scenario) {
        try {
            Class.forName(scenario[0])
                    .getDeclaredMethod(scenario[1], Scene.class)
                    .invoke(null, scene);
            report(scene.name, "passed", "");
        } catch (Throwable error) {
            var trace = new StringWriter();
            (error instanceof InvocationTargetException ? error.getCause() : error)
                    .printStackTrace(new PrintWriter(trace));
            report(scene.name, "failed", trace.toString().replaceAll("\tat java\\.base/.*\n", ""));
        }
        // Some clients take seconds to stop, and the next scenario need not wait for that.
        new Thread(scene::stopClients).start();
    }
}
