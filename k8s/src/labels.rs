//! The labels and annotations on our objects.

pub const MANAGED_BY: &str = "app.kubernetes.io/managed-by";
pub const INSTANCE: &str = "app.kubernetes.io/instance";
pub const COMPONENT: &str = "app.kubernetes.io/component";
/// Selects the objects of all slices.
pub const OURS: &str = "app.kubernetes.io/managed-by=tpukernel";

/// On an engine's pod: its StatefulSet's name, and the rank of that set's first pod.
pub const GROUP: &str = "tpukernel/group";
pub const FIRST_RANK: &str = "tpukernel/first-rank";
/// On an engine's pod: tells its StatefulSet from those of every namespace.
pub const POOL_KEY: &str = "tpukernel/pool-key";
pub const POD_INDEX: &str = "apps.kubernetes.io/pod-index";

/// On the ConfigMap: who made the slice, and the protocol version that its processes speak.
pub const OWNER: &str = "tpukernel/owner";
pub const PROTOCOL: &str = "tpukernel/protocol";
/// On the ConfigMap: the fingerprint of the settings with which the hub has been ready.
pub const STARTED: &str = "tpukernel/started";
/// On the ConfigMap and the pods: the image by its digest.
pub const PINNED_IMAGE: &str = "tpukernel/image";
/// On the hub's pod: changes when the `--init` file does.
pub const INIT_REVISION: &str = "tpukernel/init";
/// On the CPU nodes of a cluster whose TPU pools `infra` has made to autoscale.
pub const SCALES_TO_ZERO: &str = "tpukernel/tpus-scale-to-zero";
