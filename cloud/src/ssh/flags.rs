//! The backend's flags for `up`.

use std::net::IpAddr;

use tpukernel_base::{Error, Result};

use crate::gcloud::Place;

#[derive(Debug, Clone, Default, clap::Args)]
#[command(next_help_heading = "TPU VMs and SSH hosts")]
#[command(group = clap::ArgGroup::new("ssh_hosts").args(["tpu_vm", "ssh"]))]
pub struct UpArgs {
    /// Run on the workers of these TPU VMs, each given by name or number
    #[arg(long, value_name = "NAME,...", value_delimiter = ',')]
    pub tpu_vm: Vec<String>,
    /// Run on these hosts, in rank order, or on those in @FILE, one a line
    #[arg(long, value_name = "[USER@]HOST,...")]
    pub ssh: Vec<String>,
    /// Run the worker in this conda environment of the hosts (a name or a path)
    #[arg(long, value_name = "ENV", requires = "ssh_hosts", conflicts_with = "docker_image")]
    pub conda_env: Option<String>,
    /// Run the worker in a container of this image
    #[arg(long, value_name = "IMAGE", requires = "ssh_hosts")]
    pub docker_image: Option<String>,
    /// More for `docker run`, such as --docker-run-flag=--volume=/data:/data; may be repeated
    #[arg(
        long,
        value_name = "FLAG",
        allow_hyphen_values = true,
        requires = "docker_image",
        conflicts_with = "conda_env"
    )]
    pub docker_run_flag: Vec<String>,
    /// An option for ssh, such as User=ada or ProxyJump=bastion; may be repeated
    #[arg(long, value_name = "NAME=VALUE", requires = "ssh_hosts", value_parser = ssh_option)]
    pub ssh_option: Vec<String>,
    /// Reach the TPU's workers at their internal addresses
    #[arg(long, requires = "ssh_hosts", conflicts_with_all = ["ssh", "tunnel_through_iap"])]
    pub internal_ip: bool,
    /// Reach the TPU's workers through Identity-Aware Proxy, with gcloud
    #[arg(long, requires = "ssh_hosts", conflicts_with = "ssh")]
    pub tunnel_through_iap: bool,
    /// The first host's address as the others reach it [default: a private one]
    #[arg(long, value_name = "IP", requires = "ssh_hosts", conflicts_with = "tpu_vm")]
    pub controller_ip: Option<IpAddr>,
    /// Use the 18 ports from this one on the first host, for a firewall between the hosts [default: any]
    #[arg(long, value_name = "PORT", requires = "ssh_hosts", value_parser = clap::value_parser!(u16).range(1024..=65518))]
    pub base_port: Option<u16>,
    #[command(flatten)]
    pub place: Place,
}

fn ssh_option(text: &str) -> Result<String, &'static str> {
    let is_name = |name: &str| !name.is_empty() && name.chars().all(|c| c.is_ascii_alphanumeric());
    text.split_once(['=', ' '])
        .filter(|(name, _)| is_name(name))
        .map(|_| text.into())
        .ok_or("write it as in ssh_config: User=ada")
}

impl UpArgs {
    pub fn chosen(&self) -> bool {
        !self.tpu_vm.is_empty() || !self.ssh.is_empty()
    }

    /// The arguments for `docker run`.
    pub(super) fn docker_arguments(&self) -> Result<Vec<String>> {
        let split: Result<Vec<_>> = self.docker_run_flag.iter().map(|flag| split_docker_flag(flag)).collect();
        Ok(split?.concat())
    }
}

/// `--env=A=b c` is one argument, spaces and all. `-v /a:/a` is split as a shell would split it.
fn split_docker_flag(flag: &str) -> Result<Vec<String>> {
    let is_split = flag.starts_with('-') && flag.split('=').next().is_some_and(|name| name.contains(' '));
    let arguments = if is_split { shlex::split(flag) } else { Some(vec![flag.into()]) };
    arguments.ok_or_else(|| Error::usage(format!("--docker-run-flag `{flag}` has a quote that is not closed")))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn docker_flags_are_split_only_between_a_name_and_its_value() {
        assert_eq!(split_docker_flag("--env=A=b c").unwrap(), ["--env=A=b c"]);
        assert_eq!(split_docker_flag("-v '/my data:/data'").unwrap(), ["-v", "/my data:/data"]);
        assert_eq!(split_docker_flag("/my data:/data").unwrap(), ["/my data:/data"]);
        assert!(split_docker_flag("-v '/data").is_err());
    }
}
