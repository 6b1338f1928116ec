import pytest

FILE = """\
# 集群名称
brokerClusterName = Shop
brokerName=east
brokerId=0
brokerRole=ASYNC_MASTER
flushDiskType=ASYNC_FLUSH
namesrvAddr=127.0.0.1:9876;localhost:9877;
brokerIP1=127.0.0.2
brokerIP2=127.0.0.3
listenPort: 10911
storePathRootDir=/srv/east store
messageDelayLevel=1s 5s \\
    2d 15s
fileReservedTime=48
deleteWhen=04;16
autoCreateTopicEnable=false
maxMessageSize=65536
transactionTimeOut=1500
transactionCheckInterval=60000
transactionCheckMax=5
"""
DLEDGER = "dLegerGroup=raft\ndLegerPeers=n0-127.0.0.1:7000;n1-my-host:7001;n2-127.0.0.1:7002\ndLegerSelfId=n2\n"


def test_each_key_is_mapped_in_its_own_unit(configure):
    expected = {
        "cluster_name": "Shop",
        "broker_group": "east",
        "namesrv": ("127.0.0.1:9876", "127.0.0.1:9877"),
        "listen": "127.0.0.2:10911",
        "data_dir": "/srv/east store",
        "delay_levels": (1, 5, 2 * 86400, 15),
        "retention": 48 * 3600,
        "delete_hours": (4, 16),
        "auto_create_topics": False,
        "max_body_bytes": 65536,
        "transaction_timeout": 1.5,
        "transaction_check_interval": 60,
        "transaction_check_max": 5,
    }
    result = configure("broker.conf", FILE)
    assert result.settings == configure("empty.conf", "").settings | expected
    (line,) = result.said.splitlines()
    assert "not needed, and ignored: brokerId, brokerRole, flushDiskType, brokerIP2." in line


@pytest.mark.parametrize(
    "saved",
    [
        FILE.partition("\n")[2].replace("\n", "\r\n").encode("utf-8-sig"),
        FILE.encode("utf-16"),
        f"\ufeff# 订单\n{FILE}".encode("utf-16-be"),
        FILE.encode("utf-32"),
        FILE.encode("gbk"),
        FILE.replace("brokerName=east", "\n\n  BROKERNAME \t east  ").replace("false", "FALSE ").encode(),
        (FILE + "bindAddress=\n").encode(),
    ],
    ids=["windows", "utf-16", "utf-16-be", "utf-32", "gbk", "case-and-spaces", "empty-value"],
)
def test_a_file_reads_the_same_however_it_was_saved(configure, saved):
    assert configure("a.properties", saved).settings == configure("broker.conf", FILE).settings is not None


def test_flags_and_variables_beat_the_file(configure):
    got = configure("broker.conf", FILE, "--listen=127.0.0.1:1", MQCLUSTER_BROKER_GROUP="west").settings
    assert (got["listen"], got["advertise"], got["broker_group"]) == ("127.0.0.1:1", None, "west")


def test_the_last_of_a_repeated_key_wins_and_says_so(configure):
    result = configure("broker.conf", "brokerName=a\nbrokerName=b\n")
    assert result.settings["broker_group"] == "b"
    assert "line 1: brokerName is not used, because line 2" in result.said


def test_dledger_peers_give_the_group_and_this_brokers_address(configure):
    result = configure("broker.conf", DLEDGER + "listenPort=10911\nbrokerRole=SLAVE\nenableDLegerCommitLog=true")
    assert result.settings["peers"] == ("127.0.0.1:7000", "my-host:7001", "127.0.0.1:7002")
    assert (result.settings["listen"], result.settings["broker_group"]) == ("127.0.0.1:7002", "raft")
    assert "line 4: listenPort is not used" in result.said


@pytest.mark.parametrize(
    ("file", "flags", "listen", "advertise"),
    [
        ("listenPort=1", [], "127.0.0.1:1", None),
        ("brokerIP1=::1", [], "[::1]:9400", None),
        ("brokerIP1=public\nlistenPort=1\nbindAddress=0.0.0.0", [], "0.0.0.0:1", "public:1"),
        ("brokerIP1=public\nlistenPort=1", ["--listen=0.0.0.0:2"], "0.0.0.0:2", "public:2"),
        ("brokerIP1=public\nbindAddress=0.0.0.0", ["--advertise=other:3"], "0.0.0.0:9400", "other:3"),
        (DLEDGER + "bindAddress=0.0.0.0", [], "0.0.0.0:7002", "127.0.0.1:7002"),
    ],
)
def test_addresses(configure, file, flags, listen, advertise):
    settings = configure("broker.conf", file, *flags).settings
    assert (settings["listen"], settings["advertise"]) == (listen, advertise)


@pytest.mark.parametrize(
    "line",
    [
        "brokerRole=SLAVE",
        "brokerRole=sync_master",
        "brokerId=1",
        "totalReplicas=3",
        "enableControllerMode=true",
        "enableDLegerCommitLog=true",
    ],
)
def test_a_broker_that_expects_replicas_needs_peers(configure, line):
    for flags in ([], ["--peers=127.0.0.1:9400"]):
        result = configure("broker.conf", line, *flags)
        assert result.status == 2
        assert f"line 1: {line.partition('=')[0]}:" in result.said and "unreplicated" in result.said
    assert configure("broker.conf", line, MQCLUSTER_PEERS="127.0.0.1:9401").status == 0


@pytest.mark.parametrize(
    ("line", "said"),
    [
        ("mesageDelayLevel=1s", "Did you mean messageDelayLevel?"),
        ("brokerRloe=SLAVE", "Did you mean brokerRole?"),
        ("dLedgerPeers=n0-127.0.0.1:1", "Did you mean dLegerPeers?"),
        ("brokerIP=127.0.0.1", "Did you mean brokerIP1?"),
        ("data-dir='x'", "*.toml"),
        ("[broker]", "not a key"),
        ("brokerRole=SLAV", "not a role"),
        ("listenPort=70000", "not a port"),
        ("listenPort=10911 # the usual", "a line of its own"),
        ('storePathRootDir="/srv"', "quotes"),
        ("brokerIP1=127.0.0.1:9", "not a host"),
        ("namesrvAddr=127.0.0.1", "not an address"),
        ("fileReservedTime=2d", "not a number of hours"),
        ("deleteWhen=25", "hours from 0 to 23"),
        ("messageDelayLevel=1s 5", "not a duration"),
        ("maxMessageSize=1073741824", "send a reference"),
        ("autoCreateTopicEnable=flase", "not a valid boolean"),
        ("dLegerPeers=127.0.0.1:1", "not a peer"),
        ("dLegerPeers=a-127.0.0.1:1;a-127.0.0.1:2", "repeats"),
        ("dLegerPeers=a-127.0.0.1:1", "Set dLegerSelfId to one of a"),
        ("dLegerSelfId=b\ndLegerPeers=a-127.0.0.1:1", "not in dLegerPeers"),
        ("brokerConfigPaths=a.conf:b.conf", "container"),
        ("controllerDLegerPeers=n0-127.0.0.1:1", "no controller is needed"),
    ],
)
def test_a_mistake_is_an_error_with_its_key_and_line(configure, line, said):
    result = configure("broker.conf", f"# one\r\nbrokerName=\\\r\n  a\r\n\r\n{line}\r\n")
    assert (result.status, result.settings) == (2, None)
    assert f"broker.conf, line 5: {line.partition('=')[0]}: " in result.said and said in result.said


def test_a_bad_escape_names_its_line(configure):
    assert "line 2: " in configure("broker.conf", "\nstorePathRootDir=C:\\users").said


def test_the_values_of_other_keys_stay_out_of_the_log(configure):
    result = configure("broker.conf", 'authenticationEnabled=true\ninitAuthenticationUser={"password":"hunter2"}')
    assert "accounts are not read" in result.said and "hunter2" not in result.said


def test_rocketmqs_own_store_is_left_alone(configure, tmp_path):
    (tmp_path / "store" / "consumequeue").mkdir(parents=True)
    assert "holds RocketMQ's data" in configure("broker.conf", "storePathRootDir=store").said
    assert configure("broker.conf", "storePathRootDir=store", "--data-dir=other").status == 0


def test_an_empty_file_or_value_is_reported(configure):
    assert "is empty, so it sets nothing" in configure("broker.conf", "\n").said
    assert "storePathRootDir is not used, because it is empty" in configure("broker.conf", "storePathRootDir=").said
