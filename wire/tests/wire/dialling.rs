//! Our side of a connection that it has dialled, against a listener that misbehaves.

use tokio::io::AsyncWriteExt;
use tokio::net::TcpListener;
use tpukernel_wire::noise::{self, Purpose};
use tpukernel_wire::zmtp::{Plain, Socket};
use tpukernel_wire::{ConnectionFile, Message, WireError};

use crate::rig::*;
use crate::{key, signed};

/// What the dialler makes of these bytes, after the handshakes.
async fn received(bytes: &[u8]) -> Result<Option<Message>, WireError> {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let fields = serde_json::json!({"interface": "tcp://127.0.0.1", "key": "a key for tests",
        "registration": listener.local_addr().unwrap().port(), "encryption": noise::PROTOCOL});
    let file = ConnectionFile::parse(fields.to_string().as_bytes(), "a test").unwrap();
    let answering = async {
        let mut stream = listener.accept().await.unwrap().0;
        let (_, sealer) = noise::accept(&mut stream, &key(), Purpose::Controller).await.unwrap();
        let mut writer = noise::Writer::new(stream, sealer);
        writer.write_all(&[&handshake("ROUTER", b""), bytes].concat()).await.unwrap();
        writer.flush().await.map(|()| writer).unwrap()
    };
    let (socket, _open) = soon(async { tokio::join!(Socket::connect(&file), answering) }).await;
    soon(socket.unwrap().receive()).await
}

#[tokio::test]
async fn a_length_past_the_limit_is_refused_before_its_bytes_come() {
    let frames = signed("tpukernel_reply").into_frames();
    assert!(received(&encode(&frames, 0)).await.unwrap().is_some());
    assert!(received(&header(0, 1 << 60)).await.is_err());
    assert!(received(&[encode(&frames, MORE), header(0, 9 << 30)].concat()).await.is_err());
}

#[tokio::test]
async fn ipyparallels_controller_may_relay_anything_within_the_limits() {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let unsigned = vec![bytes::Bytes::from(vec![7; 1 << 20]); 40];
    let sent = [handshake("ROUTER", b""), encode(&unsigned, 0), header(0, 9 << 30)].concat();
    let answering = async {
        let mut stream = listener.accept().await.unwrap().0;
        stream.write_all(&sent).await.map(|()| stream).unwrap()
    };
    let dialling = async {
        let mut dealer = Plain::dealer("127.0.0.1", listener.local_addr().unwrap().port(), "engine").await.unwrap();
        (dealer.receive().await, dealer.receive().await)
    };
    let ((first, second), _open) = soon(async { tokio::join!(dialling, answering) }).await;
    assert!(first == Some(unsigned) && second.is_none());
}
