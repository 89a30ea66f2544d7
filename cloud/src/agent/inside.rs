//! The last step before the engine, taken where the worker will run: its variables, and the packages that it lacks.

use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Command, Stdio};

use tpukernel_base::{Context, Error, Result, text};
use tpukernel_deploy::chips::has_chips;
use tpukernel_deploy::packages::PREPARE;
use tpukernel_slice::host;

use super::container::RunFlags;
use super::folder::{ACTIVITY, BINARY, BUSY, CONNECTION, ENTER, Folder, PROGRAMS, WHEELHOUSE};
use super::requests::Launch;

/// Where `prepare.py` leaves the variables that make its packages importable.
const PACKAGE_VARIABLES: &str = "variables.json";

/// What makes our binary do [`run`].
pub fn arguments(folder: &Folder) -> [OsString; 4] {
    ["tpu".into(), "agent".into(), folder.path().into(), "inside".into()]
}

struct Environment {
    launch: Launch,
    python: PathBuf,
    /// Where we put the packages that this Python lacks.
    packages: Folder,
}

impl Environment {
    fn new(folder: &Folder) -> Result<Self> {
        let launch = folder.launch()?;
        let mut python = PathBuf::from(&*shellexpand::tilde(launch.worker.python.as_deref().unwrap_or("python3")));
        if python.components().count() > 1 {
            python = std::path::absolute(&python).context("can't find the current folder")?;
        }
        // A container can't write to the folder.
        let packages = match launch.worker.docker_image {
            Some(_) => "/tmp/tpukernel-packages".into(),
            None => folder.join("packages"),
        };
        Ok(Self { launch, python, packages: Folder::new(packages) })
    }

    /// With the user's variables and ours, but not yet with our packages.
    fn bare_command(&self, program: impl AsRef<OsStr>) -> Command {
        let Launch { rank, hosts, worker, jax_coordinator, relay_port, master, .. } = &self.launch;
        let mut command = Command::new(program);
        if let Some(address) = jax_coordinator.as_ref().filter(|_| !has_chips()) {
            command.env(host::JAX_COORDINATOR, address).env("JAX_COORDINATOR_BIND_ADDRESS", address);
        }
        command.envs(relay_port.map(|port| ("TPUKERNEL_RELAY_PORT", port.to_string())));
        if let Some(master) = master {
            command.env(host::MASTER_ADDR, master.ip().to_string()).env(host::MASTER_PORT, master.port().to_string());
        }
        let mut given = BTreeMap::from_iter(RunFlags::split(&worker.docker_run_flags).variables);
        given.extend(worker.env.iter().cloned());
        command.envs(&given).env(host::RANK, rank.to_string()).env(host::HOSTS, hosts.to_string());
        command.env("TPUKERNEL_PYTHON", &self.python);
        // So that `python` and `pip` in a command are the worker's.
        if let Some(programs) = self.python.parent().filter(|programs| programs.is_absolute()) {
            let rest = given.get("PATH").map(OsString::from).or_else(|| std::env::var_os("PATH"));
            let rest = rest.filter(|rest| !rest.is_empty()).unwrap_or("/usr/bin:/bin".into());
            command.env("PATH", [programs.as_os_str(), &rest].join(OsStr::new(":")));
        }
        command
    }

    fn command(&self, program: impl AsRef<OsStr>) -> Result<Command> {
        let mut command = self.bare_command(program);
        if let Some(variables) = self.packages.load::<BTreeMap<String, String>>(PACKAGE_VARIABLES)? {
            command.envs(variables);
        }
        Ok(command)
    }

    fn install_lacking(&self, folder: &Folder) -> Result<()> {
        let mut prepare = self.bare_command(&self.python);
        prepare.arg("-B").arg(folder.join(PROGRAMS).join(PREPARE.0));
        prepare.arg(self.packages.join(PACKAGE_VARIABLES)).arg(folder.join(WHEELHOUSE));
        let output = prepare.stdin(Stdio::null()).output().map_err(|cause| {
            Error::new(format!("can't use the Python `{}`: {cause}", self.python.display()))
                .hint("name another with --python")
        })?;
        if !output.status.success() {
            let complaint = String::from_utf8_lossy(&output.stderr);
            return Err(Error::new(text::last_lines(&complaint, 10)).during(self.python.display()));
        }
        eprint!("{}", String::from_utf8_lossy(&output.stdout));
        Ok(())
    }

    fn engine(&self, folder: &Folder) -> Result<Command> {
        self.install_lacking(folder)?;
        let (mut engine, activity) = (self.command(folder.join(BINARY))?, folder.join(ACTIVITY));
        engine.args(["engine", "--file"]).arg(folder.join(CONNECTION)).arg("--python").arg(&self.python);
        engine.env("TPUKERNEL_ACTIVITY_FILE", &activity);
        // In place, since a container has this very file mounted.
        std::fs::write(&activity, BUSY).context(format_args!("can't write {}", activity.display()))?;
        Ok(engine)
    }

    fn shell(&self, folder: &Folder) -> Result<Command> {
        let has_conda = self.launch.worker.conda_env.is_some();
        let mut shell = self.command(if has_conda { "bash" } else { "sh" })?;
        match has_conda {
            true => shell.arg("--rcfile").arg(folder.join(ENTER)).arg("-i"),
            false => shell.args(["-c", r#"exec "${SHELL:-$(command -v bash || echo sh)}" -i"#]),
        };
        Ok(shell)
    }
}

pub fn run(folder: &Folder, arguments: &[String]) -> Result<()> {
    let environment = Environment::new(folder)?;
    let failure = match arguments {
        [verb] if verb == "engine" => environment.engine(folder)?.exec(),
        [verb] if verb == "shell" => environment.shell(folder)?.exec(),
        _ => environment.command(folder.join(BINARY))?.args(arguments).exec(),
    };
    Err(failure).context("can't start a program on the host")
}
