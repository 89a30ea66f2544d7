//! Each chip's memory and duty cycle, from the gRPC service that libtpu runs in whichever process holds the chips.
//!
//! The messages are those of `tpu.monitoring.runtime` in the package `tpu-info`, without the fields that we don't read.

use std::collections::BTreeMap;
use std::net::Ipv4Addr;
use std::time::Duration;

use bytes::{BufMut, Bytes};
use h2::client::SendRequest;
use prost::Message;
use tokio::net::TcpStream;
use tokio::sync::watch;
use tpukernel_base::{Context, Error, Result};
use tpukernel_slice::devices::has_chips;
use tpukernel_wire::protocol::{Chip, HEARTBEAT};

/// libtpu's own variable. Each process that holds chips serves one of its ports.
const PORTS: &str = "TPU_RUNTIME_METRICS_PORTS";
const DEFAULT_PORT: u16 = 8431;
const MOST_PORTS: usize = 16;
const METHOD: &str = "tpu.monitoring.runtime.RuntimeMetricService/GetRuntimeMetric";
const METRICS: [&str; 3] = [
    "tpu.runtime.hbm.memory.usage.bytes",
    "tpu.runtime.hbm.memory.total.bytes",
    "tpu.runtime.tensorcore.dutycycle.percent",
];
const PATIENCE: Duration = Duration::from_secs(3);
const LARGEST_ANSWER: usize = 1 << 16;
/// Before each message of gRPC: whether it is compressed, and its length.
const PREFIX: usize = 5;

#[derive(Message)]
struct MetricRequest {
    #[prost(string, tag = "1")]
    metric_name: String,
}

#[derive(Message)]
struct MetricResponse {
    #[prost(message, optional, tag = "1")]
    metric: Option<TpuMetric>,
}

#[derive(Message)]
struct TpuMetric {
    #[prost(message, repeated, tag = "3")]
    metrics: Vec<Metric>,
}

#[derive(Message)]
struct Metric {
    #[prost(message, optional, tag = "1")]
    attribute: Option<Attribute>,
    #[prost(message, optional, tag = "3")]
    gauge: Option<Gauge>,
}

#[derive(Message)]
struct Attribute {
    #[prost(message, optional, tag = "2")]
    value: Option<AttrValue>,
}

#[derive(Message)]
struct AttrValue {
    #[prost(int64, tag = "3")]
    int_attr: i64,
}

#[derive(Message)]
struct Gauge {
    #[prost(double, optional, tag = "1")]
    as_double: Option<f64>,
    #[prost(int64, optional, tag = "2")]
    as_int: Option<i64>,
}

/// One metric's values, by device id.
type Readings = BTreeMap<i64, f64>;

pub struct ChipWatch(watch::Receiver<Vec<Chip>>);

impl ChipWatch {
    /// A host with no TPU asks nobody, unless the variable names a port.
    pub fn start() -> Self {
        let ports: Vec<u16> = match std::env::var(PORTS) {
            Ok(ports) => ports.split(',').filter_map(|port| port.trim().parse().ok()).take(MOST_PORTS).collect(),
            Err(_) => has_chips().then_some(DEFAULT_PORT).into_iter().collect(),
        };
        let (sender, latest) = watch::channel(Vec::new());
        if !ports.is_empty() {
            tokio::spawn(async move {
                while sender.send(read_all(&ports).await).is_ok() {
                    tokio::time::sleep(HEARTBEAT).await;
                }
            });
        }
        Self(latest)
    }

    pub fn latest(&self) -> Vec<Chip> {
        self.0.borrow().clone()
    }
}

async fn read_all(ports: &[u16]) -> Vec<Chip> {
    let mut all = <[Readings; 3]>::default();
    let answers = ports.iter().map(|port| tokio::time::timeout(PATIENCE, read_port(*port)));
    for answer in futures::future::join_all(answers).await {
        match answer.context("no answer").flatten() {
            Ok(readings) => all.iter_mut().zip(readings).for_each(|(all, more)| all.extend(more)),
            // Nobody listens until JAX has started.
            Err(cause) => log::debug!("can't read the chips' metrics: {cause}"),
        }
    }
    chips(&all)
}

async fn read_port(port: u16) -> Result<[Readings; 3]> {
    let stream = TcpStream::connect((Ipv4Addr::LOCALHOST, port)).await.context(format_args!("port {port}"))?;
    let (client, connection) = h2::client::handshake(stream).await.context("it does not speak HTTP/2")?;
    let read_each = async {
        let mut readings = <[Readings; 3]>::default();
        for (readings, name) in readings.iter_mut().zip(METRICS) {
            match read_metric(client.clone(), port, name).await {
                Ok(read) => *readings = read,
                Err(cause) => log::debug!("can't read {name}: {cause}"),
            }
        }
        readings
    };
    tokio::select! {
        readings = read_each => Ok(readings),
        _ = connection => Err(Error::new("it closed the connection")),
    }
}

async fn read_metric(client: SendRequest<Bytes>, port: u16, name: &str) -> Result<Readings> {
    let message = MetricRequest { metric_name: name.into() }.encode_to_vec();
    let mut framed = vec![0];
    framed.put_u32(message.len() as u32);
    framed.extend(message);
    let request = http::Request::post(format!("http://localhost:{port}/{METHOD}"))
        .header("content-type", "application/grpc")
        .header("te", "trailers")
        .body(())
        .context("no request")?;
    let exchange = async {
        let (response, mut sending) = client.ready().await?.send_request(request, false)?;
        sending.send_data(framed.into(), true)?;
        let (mut body, mut answer) = (response.await?.into_body(), Vec::new());
        while answer.len() < LARGEST_ANSWER
            && let Some(data) = body.data().await.transpose()?
        {
            body.flow_control().release_capacity(data.len())?;
            answer.extend(data);
        }
        Ok::<_, h2::Error>(answer)
    };
    let answer = exchange.await.context("the call failed")?;
    let message = answer.get(PREFIX..).ok_or_else(|| Error::new("it was refused"))?;
    let metrics =
        MetricResponse::decode(message).context("its answer is no metric")?.metric.unwrap_or_default().metrics;
    let reading = |Metric { attribute, gauge }| {
        let (device, gauge): (Attribute, Gauge) = attribute.zip(gauge)?;
        let value = gauge.as_double.or(gauge.as_int.map(|value| value as f64))?;
        (value >= 0.0).then_some((device.value?.int_attr, value))
    };
    Ok(metrics.into_iter().filter_map(reading).collect())
}

/// The duty cycle is a chip's. Memory is a device's, and some chips are two devices.
fn chips([used, limits, duty_cycles]: &[Readings; 3]) -> Vec<Chip> {
    let count = if duty_cycles.is_empty() { used.len() } else { duty_cycles.len() };
    let bytes = |readings: &Readings, chip: usize| {
        let each = readings.len() / count;
        let is_whole = each > 0 && readings.len().is_multiple_of(count);
        is_whole.then(|| readings.values().skip(chip * each).take(each).sum::<f64>() as u64)
    };
    let chip = |chip| Chip {
        bytes_used: bytes(used, chip),
        bytes_limit: bytes(limits, chip),
        duty_cycle_percent: duty_cycles.values().nth(chip).map(|percent| percent.round().min(100.0) as u8),
    };
    (0..count).map(chip).collect()
}
