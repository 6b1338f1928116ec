import org.apache.rocketmq.common.compression.CompressionType;

/** Bodies that are compressed with something other than zlib. */
class Codecs {
    static void lz4(Scene scene) throws Exception {
        crosses(scene, CompressionType.LZ4);
    }

    static void zstd(Scene scene) throws Exception {
        crosses(scene, CompressionType.ZSTD);
    }

    private static void crosses(Scene scene, CompressionType codec) throws Exception {
        scene.createTopic(1);
        scene.producer().setCompressType(codec);
        String body = String.join(" ", Scene.numbered("squeeze me ", 10_000));
        scene.send(scene.message(body));
        Check.that(Inbox.text(scene.consume().take(1).get(0)).equals(body), "the body is intact");
    }
}
