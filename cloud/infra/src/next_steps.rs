//! The commands that lead from an applied environment to a running slice.

use tpukernel_base::Result;
use tpukernel_slice::Shape;

use crate::environment::{Cluster, Environment, Outputs};
use crate::output::print;
use crate::settings::Platform;

/// The shape's topology, unless its name implies it.
pub fn unusual_topology(shape: &Shape) -> Option<String> {
    shape.topology().filter(|_| shape.name().parse().as_ref() != Ok(shape))
}

/// Points out settings that are valid but likely to disappoint.
pub fn warn(environment: &Environment) -> Result<()> {
    let (settings, shape) = (&environment.settings, environment.settings.shape()?);
    if settings.platform == Platform::TpuVm && settings.ssh_from.is_empty() {
        eprintln!(
            "warning: only machines inside the network can reach the hosts. To work from outside, add \"iap\" or your \
             address to `ssh_from` in {}",
            environment.settings_file().display()
        );
    }
    if settings.platform == Platform::Gke && settings.filestore_gib == 0 {
        eprintln!(
            "warning: there is no Filestore, and GKE's own classes can't mount on this network, so `tpukernel up` needs \
             --nfs, --claim or --storage-class"
        );
    }
    if settings.data_disk_gib > 0 && settings.disk_type(&shape) == "pd-balanced" && shape.hosts() > 10 {
        eprintln!("warning: Google may refuse to share a pd-balanced disk among more than 10 hosts");
    }
    Ok(())
}

/// Prints the commands, and nothing else, to stdout.
pub fn show(environment: &Environment, outputs: &Outputs) -> Result<()> {
    let name = &environment.name;
    warn(environment)?;
    eprintln!("`{name}` is ready. Its bucket is gs://{}.", outputs.bucket);
    let commands = match &outputs.cluster {
        Some(cluster) => {
            if let Some(pods) = &cluster.pods {
                eprintln!("Its pods may use that bucket. To let them use more, grant roles to {pods}");
            }
            if environment.settings.flex_start {
                eprintln!("Its TPUs are billed from when a slice gets them until GKE removes the idle nodes.");
            } else if environment.settings.scale_to_zero && environment.settings.reservation.is_none() {
                eprintln!("Its TPUs are billed until no pod has used them for about 10 minutes. `up` gets them back.");
            } else {
                eprintln!("Its TPUs are billed until you run `{} --only tpu`.", environment.command("destroy"));
            }
            on_gke(environment, outputs, cluster)?
        }
        None => on_tpu_vms(environment, outputs),
    };
    eprintln!("Next:");
    print(&(commands.join("\n") + "\n"));
    Ok(())
}

fn on_gke(environment: &Environment, outputs: &Outputs, cluster: &Cluster) -> Result<Vec<String>> {
    let (settings, shape) = (&environment.settings, environment.settings.shape()?);
    let Cluster { name, location, context, .. } = cluster;
    let credentials = format!(
        "gcloud container clusters get-credentials {name} --location {location} --project {}",
        settings.project
    );
    let up = [
        Some(format!("tpukernel up --slice {} --context {context}", shape.name())),
        outputs
            .filestore
            .as_ref()
            .map(|f| format!("--filestore {}/{}/{} --filestore-ip {}", f.location, f.instance, f.share, f.ip)),
        unusual_topology(&shape).map(|topology| format!("--topology {topology}")),
        settings.spot.then(|| "--spot".into()),
        settings.flex_start.then(|| "--flex-start".into()),
        settings.reservation.as_ref().map(|reservation| format!("--reservation {reservation}")),
        (settings.num_slices > 1).then(|| format!("--num-slices {}", settings.num_slices)),
    ];
    Ok(vec![credentials, up.into_iter().flatten().collect::<Vec<_>>().join(" ")])
}

fn on_tpu_vms(environment: &Environment, outputs: &Outputs) -> Vec<String> {
    let Environment { name, settings, .. } = environment;
    let empty_disk = outputs.data_disk.as_ref().filter(|disk| !disk.filled);
    // Hosts get public addresses only if something may reach them there.
    let (create, up) = match &settings.ssh_from[..] {
        [] => (" --internal-ip", " --internal-ip"),
        [only] if only == "iap" => (" --internal-ip", " --tunnel-through-iap"),
        _ => ("", ""),
    };
    // Only a queued resource can name its reservation.
    let queued = if settings.reservation.is_some() { " --queued" } else { "" };
    let commands = [
        empty_disk.map(|_| format!("{} prepare.sh", environment.command("fill"))),
        Some(format!("tpukernel tpu create {name} --infra {name}{create}{queued}")),
        Some(format!("tpukernel up --tpu-vm {name} --project {} --zone {}{up}", settings.project, settings.zone)),
    ];
    commands.into_iter().flatten().collect()
}

#[cfg(test)]
mod tests {
    use serde_json::json;
    use tpukernel_slice::Home;

    use super::*;
    use crate::settings::Settings;

    #[test]
    fn the_commands_fit_the_firewall_and_the_reservation() {
        let outputs = json!({"network": "n", "subnetwork": "s", "service_account": "a", "bucket": "b"});
        let outputs: Outputs = serde_json::from_value(outputs).unwrap();
        for (ssh_from, reservation, create, up) in [
            (vec![], None, " --internal-ip", " --internal-ip"),
            (vec!["iap".into()], None, " --internal-ip", " --tunnel-through-iap"),
            (vec!["iap".into(), "203.0.113.7".into()], Some("ours".into()), " --queued", ""),
        ] {
            let settings =
                Settings { project: "p".into(), zone: "z".into(), ssh_from, reservation, ..Settings::default() };
            let expected = [
                format!("tpukernel tpu create lab --infra lab{create}"),
                format!("tpukernel up --tpu-vm lab --project p --zone z{up}"),
            ];
            assert_eq!(
                on_tpu_vms(
                    &Environment { name: "lab".into(), home: Home("".into()), dir: "".into(), settings },
                    &outputs
                ),
                expected
            );
        }
    }
}
