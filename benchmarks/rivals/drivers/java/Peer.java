import java.util.List;

/** A broker's Java client library: its admin calls, and its connections. */
interface Peer {
    /** What a topic that nobody reads may keep. */
    long RETENTION_BYTES = 1L << 30;

    /** What a client is tuned for. */
    enum Mode { PIPELINED, SPREAD, AWAITED, TRANSACTIONAL, FAILOVER }

    Client connect(String address, Mode mode) throws Exception;

    void create(String address, List<String> topics, String kind) throws Exception;

    /** Returns the node that leads the topic, or throws unless all three nodes have it. */
    int leader(String address, String topic) throws Exception;

    long stored(String address, List<String> topics) throws Exception;

    void delete(String address, String topic) throws Exception;
}
