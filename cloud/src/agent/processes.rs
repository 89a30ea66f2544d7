//! Starts, finds and stops the controller and the engine of one host.

use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom};
use std::net::Shutdown;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::time::Duration;

use tpukernel_base::process::{self, Process};
use tpukernel_base::{Context, Error, ErrorKind, Result, files, text};
use tpukernel_deploy::packages::{HOST_PROGRAMS, PREPARE};
use tpukernel_deploy::runtime::content_id;
use tpukernel_slice::host;

use super::container::Container;
use super::folder::{
    self, ACTIVITY, BINARY, CONNECTION, CONTAINER, CONTROLLER, ENTER, Folder, IDLE, INIT, LAUNCH, LOGIN_LOG, ORIGIN,
    PROGRAMS, WHEELHOUSE, WHEELS,
};
use super::logind::Shelter;
use super::requests::{Controller, ControllerStarted, Inspection, Launch, Origin, Ran, Role, Status, runs_otherwise};
use super::{ENTER_SCRIPT, inside};

const LOG_BYTES: u64 = 4 << 20;

impl Role {
    fn name(self) -> &'static str {
        match self {
            Self::Controller => "controller",
            Self::Engine => "engine",
        }
    }

    fn log_file(self, folder: &Folder) -> PathBuf {
        folder.join(&format!("{}.log", self.name()))
    }

    fn pid_file(self) -> String {
        format!("{}.pid", self.name())
    }

    fn process(self, folder: &Folder) -> Result<Option<Process>> {
        Ok(folder.load(&self.pid_file())?.filter(Process::is_alive))
    }

    fn is_running(self, folder: &Folder) -> Result<bool> {
        if self.process(folder)?.is_some() {
            return Ok(true);
        }
        // The process is only Docker's client, and the container goes on without it.
        match self {
            Self::Engine => Container::recorded(folder)?.map_or(Ok(false), |container| container.is_running()),
            Self::Controller => Ok(false),
        }
    }

    /// Gives what the user must be told.
    fn spawn(self, folder: &Folder, origin: &Origin, mut command: Command) -> Result<Vec<String>> {
        let (shelter, log) = (Shelter::arrange()?, self.log_file(folder));
        folder.store(ORIGIN, origin)?;
        // The log of the run before is kept apart, so that what this one says can be told from it.
        unless_absent(std::fs::rename(&log, log.with_extension("log.1"))).context("can't put the last log aside")?;
        command.env(folder::VARIABLE, folder.path());
        folder.store(&self.pid_file(), &Process::spawn(&mut shelter.wrap(command), &log)?)?;
        Ok(shelter.notes)
    }

    /// Waits until `ready` gives something, or fails with the end of the log if the process ends first.
    fn wait<T>(self, folder: &Folder, ready: impl Fn() -> Result<Option<T>>) -> Result<T> {
        while self.is_running(folder)? {
            match ready()? {
                Some(value) => return Ok(value),
                None => std::thread::sleep(Duration::from_millis(20)),
            }
        }
        Err(Error::new(match text::last_lines(&self.log(folder)?, 12) {
            "" => format!("the {} ended as it started, without a word, as when it is killed", self.name()),
            log => format!("the {} ended as it started:\n{}", self.name(), text::indent(log)),
        }))
    }

    fn log(self, folder: &Folder) -> Result<String> {
        let (path, mut log) = (self.log_file(folder), Vec::new());
        let read = File::open(&path).and_then(|mut file| {
            file.seek(SeekFrom::Start(file.metadata()?.len().saturating_sub(LOG_BYTES)))?;
            file.take(LOG_BYTES).read_to_end(&mut log)
        });
        unless_absent(read).context(format_args!("can't read {}", path.display()))?;
        Ok(String::from_utf8_lossy(&log).into_owned())
    }
}

fn unless_absent<T>(outcome: io::Result<T>) -> io::Result<Option<T>> {
    match outcome {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        outcome => outcome.map(Some),
    }
}

/// All that descends from what we started, wherever it has gone since.
fn marked(folder: &Folder) -> Result<Vec<Process>> {
    process::find_marked(&format!("{}={}", folder::VARIABLE, folder.path().display()))
}

pub fn inspect(folder: &Folder) -> Result<Inspection> {
    let controller = Role::Controller.process(folder)?;
    let engine_runs = Role::Engine.is_running(folder)?;
    let may_be_busy = match engine_runs {
        true => files::read_if_present(&folder.join(ACTIVITY))?.is_none_or(|activity| activity != IDLE),
        false => marked(folder)?.into_iter().any(|process| Some(process) != controller),
    };
    Ok(Inspection {
        origin: folder.load(ORIGIN)?,
        controller: if controller.is_some() { folder.load(CONTROLLER)? } else { None },
        engine: engine_runs.then(|| folder.launch()).transpose()?,
        init: files::read_if_present(&folder.join(INIT))?.as_deref().map(content_id),
        may_be_busy,
    })
}

pub fn start_controller(
    folder: &Folder,
    origin: &Origin,
    wanted: &Controller,
    init: Option<String>,
) -> Result<ControllerStarted> {
    let _lock = folder.lock()?;
    let (profile, init_file) = (folder.join("controller"), folder.join(INIT));
    let is_same = folder.load(CONTROLLER)?.as_ref() == Some(wanted);
    let is_running = Role::Controller.is_running(folder)?;
    if is_running && !is_same {
        return Err(runs_otherwise(&wanted.name));
    }
    if let Some(code) = init {
        files::write_private(&init_file, code)?;
    }
    let mut notes = Vec::new();
    if !is_running {
        // The state holds its key and ports, which stay unless it is to listen elsewhere.
        files::remove_dir_if_present(&if is_same { profile.join("security") } else { profile.clone() })?;
        folder.store(CONTROLLER, wanted)?;
        let (mut command, ip) = (Command::new(folder.join(BINARY)), wanted.ip.to_string());
        command.args(["controller", "--name", &wanted.name, "--hosts", &wanted.hosts.to_string()]);
        command.args(["--ip", &ip, "--location", &ip]).args(wanted.base_port.map(|port| format!("--base-port={port}")));
        command.arg("--profile-dir").arg(&profile).arg("--state-dir").arg(profile.join("state"));
        command.arg("--init").arg(init_file).arg("--plain-on-loopback");
        notes = Role::Controller.spawn(folder, origin, command)?;
    }
    let read = |side: &str| {
        let bytes = files::read_if_present(&profile.join(format!("security/ipcontroller-{side}.json")))?;
        Ok::<_, Error>(bytes.map(|bytes| String::from_utf8_lossy(&bytes).into_owned()))
    };
    let (client_file, engine_file) = Role::Controller.wait(folder, || Ok(read("client")?.zip(read("engine")?)))?;
    Ok(ControllerStarted { client_file, engine_file, notes })
}

/// Gives what the user must be told.
pub fn start_engine(folder: &Folder, origin: &Origin, launch: &Launch, connection: &str) -> Result<Vec<String>> {
    let lock = folder.lock()?;
    let is_running = Role::Engine.is_running(folder)?;
    if is_running && folder.launch()? != *launch {
        return Err(runs_otherwise(&launch.name));
    }
    // A running engine reads this again if its controller is a new one.
    files::write_private(&folder.join(CONNECTION), connection)?;
    let mut notes = Vec::new();
    if !is_running {
        notes = Role::Engine.spawn(folder, origin, prepare_engine(folder, launch)?)?;
    }
    // Pulling an image may take long, and `stop` need not wait for it.
    drop(lock);
    let has_begun = || Ok(files::read_if_present(&folder.join(ACTIVITY))?.filter(|activity| !activity.is_empty()));
    Role::Engine.wait(folder, has_begun).map(|_| notes).map_err(|error| {
        let hint = "`tpukernel shell` opens a shell on every host to mend this; then run `tpukernel up` again";
        unfinished_login(folder).unwrap_or(error).hint(hint)
    })
}

/// If the start-up files never gave the shell back.
fn unfinished_login(folder: &Folder) -> Option<Error> {
    let log = String::from_utf8_lossy(&std::fs::read(folder.join(LOGIN_LOG)).ok()?).into_owned();
    if log.lines().any(|line| line == "--tpukernel--") {
        return None;
    }
    let cause = "a start-up file, such as ~/.profile, ended or replaced the login shell before the engine could start";
    Some(Error::new(match text::last_lines(&log, 3) {
        "" => cause.into(),
        printed => format!("{cause}; the last output was:\n{}", text::indent(printed)),
    }))
}

/// Writes all that a new engine needs, and gives the command that starts it.
fn prepare_engine(folder: &Folder, launch: &Launch) -> Result<Command> {
    if let Some(earlier) = Container::recorded(folder)? {
        earlier.remove()?;
        std::fs::remove_file(folder.join(CONTAINER)).context("can't forget the last container")?;
    }
    folder.store(LAUNCH, launch)?;
    files::write_private(&folder.join(ACTIVITY), "")?;
    files::write_private(&folder.join(ENTER), ENTER_SCRIPT)?;
    for (name, source) in HOST_PROGRAMS.into_iter().chain([PREPARE]) {
        files::write_private(&folder.join(PROGRAMS).join(name), source)?;
    }
    unpack_wheels(folder)?;
    unless_absent(std::fs::remove_file(folder.join(LOGIN_LOG))).context("can't remove the last login's log")?;
    let mut command = match &launch.worker.docker_image {
        Some(image) => {
            let container = Container::find(folder)?;
            container.remove()?;
            folder.store(CONTAINER, &container)?;
            container.run(folder, image, &launch.worker.docker_run_flags)
        }
        None => {
            let mut command = logged_in(folder, launch);
            command.env("TPUKERNEL_LOGIN_LOG", folder.join(LOGIN_LOG));
            command
        }
    };
    command.args(inside::arguments(folder)).arg("engine");
    Ok(command)
}

fn unpack_wheels(folder: &Folder) -> Result<()> {
    let wheelhouse = folder.join(WHEELHOUSE);
    files::remove_dir_if_present(&wheelhouse)?;
    let archive = unless_absent(File::open(folder.join(WHEELS))).context("can't read the wheelhouse")?;
    archive
        .map_or(Ok(()), |archive| tar::Archive::new(archive).unpack(wheelhouse).context("can't unpack the wheelhouse"))
}

/// Our binary, run in a login's environment and in the conda environment.
fn logged_in(folder: &Folder, launch: &Launch) -> Command {
    let mut command = Command::new("bash");
    command.arg(folder.join(ENTER)).arg(folder.join(BINARY));
    if let Some(name) = &launch.worker.conda_env {
        command.env("TPUKERNEL_CONDA_ENV", &*shellexpand::tilde(name));
    }
    command
}

/// Our binary, run where the engine runs.
fn beside_engine(folder: &Folder, terminal: bool) -> Result<Command> {
    Ok(match Container::recorded(folder)? {
        Some(container) => container.exec(folder, terminal),
        None => logged_in(folder, &folder.launch()?),
    })
}

pub fn status(folder: &Folder, role: Role) -> Result<Status> {
    Ok(Status { running: role.is_running(folder)?, log: role.log(folder)? })
}

pub fn exec(folder: &Folder, arguments: &[String]) -> Result<Ran> {
    // A container can't see the processes of its host, and any of those may hold the chips.
    let on_host = arguments.first().is_some_and(|verb| verb == "chip-holders");
    let mut command = if on_host { Command::new(folder.join(BINARY)) } else { beside_engine(folder, false)? };
    command.args(inside::arguments(folder)).args(arguments);
    run_to_its_end(command).context("can't run a command on the host")
}

/// Pipes would stay open for as long as anything that the login has left running. A socket can be shut for all.
fn run_to_its_end(mut command: Command) -> io::Result<Ran> {
    let [(stdout, to_stdout), (stderr, to_stderr)] = [UnixStream::pair()?, UnixStream::pair()?];
    command.stdout(OwnedFd::from(to_stdout.try_clone()?)).stderr(OwnedFd::from(to_stderr.try_clone()?));
    let mut child = command.stdin(Stdio::null()).spawn()?;
    let [stdout, stderr] = [stdout, stderr].map(|mut stream| {
        std::thread::spawn(move || {
            let mut bytes = Vec::new();
            stream.read_to_end(&mut bytes).map(|_| String::from_utf8_lossy(&bytes).into_owned())
        })
    });
    let exit_code = child.wait()?.code().unwrap_or(1);
    [to_stdout, to_stderr].iter().try_for_each(|stream| stream.shutdown(Shutdown::Write))?;
    let [stdout, stderr] = [stdout, stderr].map(|reader| reader.join().unwrap_or(Err(io::ErrorKind::Other.into())));
    Ok(Ran { exit_code, stdout: stdout?, stderr: stderr? })
}

/// The user gets a shell whatever is wrong, since it is how things are mended.
pub fn shell(folder: &Folder) -> Result<()> {
    let beside = match Role::Engine.is_running(folder) {
        Ok(true) => beside_engine(folder, true),
        Ok(false) => Err(Error::new("This host's engine is not running")),
        Err(error) => Err(error),
    };
    let failure = match beside {
        Ok(mut command) => command.args(inside::arguments(folder)).arg("shell").exec(),
        Err(error) => {
            eprintln!("{}, so this is a plain login shell.", error.message);
            let mut shell = Command::new(std::env::var_os("SHELL").unwrap_or("sh".into()));
            shell.arg("-l").envs(folder.launch().map(|launch| (host::RANK, launch.rank.to_string()))).exec()
        }
    };
    Err(failure).context("can't open a shell")
}

/// The caller removes the folder, once this binary, which NFS would keep in it, has ended.
pub fn stop(folder: &Folder, look_for_container: bool) -> Result<()> {
    let _lock = folder.lock()?;
    let container = match Container::recorded(folder) {
        Ok(None) if !look_for_container => None,
        Ok(Some(container)) => Some(container),
        Ok(None) | Err(_) => Some(Container::find(folder)?),
    };
    container.iter().try_for_each(Container::remove)?;
    let mut ours = Vec::new();
    for role in [Role::Engine, Role::Controller] {
        match role.process(folder) {
            // Its mark finds it.
            Err(error) if error.kind == ErrorKind::Damaged => {}
            process => ours.extend(process?),
        }
    }
    process::stop_all(&ours, Duration::from_secs(5));
    // One of them may start another just as it ends.
    for grace in [Duration::from_secs(1), Duration::ZERO] {
        process::stop_all(&marked(folder)?, grace);
    }
    match marked(folder)?.first() {
        Some(left) => Err(Error::new(format!("process {} did not end, even when killed", left.pid))),
        None => Ok(()),
    }
}
