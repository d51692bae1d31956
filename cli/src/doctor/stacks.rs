//! The MPI, UCX and libfabric that are on `PATH`, as a job that is started from here would get them.

use std::collections::BTreeMap;
use std::env;
use std::fmt::{self, Display};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::Result;
use serde::Serialize;

use super::configuration::{ALLOW_VERBS, Configuration};
use super::probe::{self, Probe};
use crate::helper;
use crate::middleware::installation::prefix_of;
use crate::nic::{Nic, Protocol};
use crate::process::{Supervisor, executable};
use crate::provider::Provider;
use crate::session::Session;

/// The first UCX that connects its QPs by TCP, and so needs no UD.
const OLDEST_UCX: [u32; 2] = [1, 16];

#[derive(Default, Serialize)]
pub struct Stack {
    name: &'static str,
    version: Option<String>,
    /// The tool that was found on `PATH`.
    program: PathBuf,
    pub libibverbs: Option<PathBuf>,
    /// The library that would serve the FastLinQ.
    pub provider: Option<PathBuf>,
    pub transport: Option<String>,
    /// `None` if that cannot be told.
    pub uses_rdma: Option<bool>,
    #[serde(skip)]
    pub has_old_ucx: bool,
    /// How it fails to start.
    pub error: Option<String>,
    /// What puts it on the NIC for every job.
    configuration: Option<Configuration>,
}

struct Examiner<'a> {
    supervisor: &'a Supervisor,
    /// Puts the probes on our provider. On stock they would leak QP numbers.
    session: Session,
    nics: &'a [Nic],
}

pub fn examine(supervisor: &Supervisor, nics: &[Nic]) -> Result<Vec<Stack>> {
    let examiner = Examiner { supervisor, session: Session::new(Provider::Ours, None)?, nics };
    let mut stacks = Vec::new();
    if let Some(launcher) = executable::find("mpirun").or_else(|| executable::find("mpiexec")) {
        stacks.push(examiner.mpi(launcher)?);
    }
    // UCX does not support iWARP.
    let has_roce = nics.iter().any(|nic| nic.protocol == Protocol::Roce);
    if let Some(tool) = executable::find("ucx_info").filter(|_| has_roce) {
        stacks.push(examiner.ucx(tool)?);
    }
    if let Some(tool) = executable::find("fi_info") {
        stacks.push(examiner.libfabric(tool)?);
    }
    let mut providers = BTreeMap::new();
    for stack in &mut stacks {
        if let Some(library) = &stack.libibverbs {
            let known = providers.entry(library.clone());
            stack.provider = known.or_insert_with(|| examiner.provider_under(library)).clone();
        }
    }
    supervisor.stop_if_interrupted()?;
    Ok(stacks)
}

impl Examiner<'_> {
    fn ask(&self, program: &Path, arguments: &[&str]) -> Result<Probe> {
        Probe::of(self.supervisor, self.session.command(program).args(arguments))
    }

    fn mpi(&self, launcher: PathBuf) -> Result<Stack> {
        let about = self.ask(&launcher, &["--version"])?;
        let open_mpi = about.word_after("(Open MPI)").or_else(|| about.word_after("(OpenRTE)"));
        let mpich = about.all_after("HYDRA build").next().and(about.word_after("Version:"));
        let (name, libraries) = match (open_mpi, mpich) {
            (Some(_), _) => ("Open MPI", &["libmpi.so.40"][..]),
            (_, Some(_)) => ("MPICH", &["libmpich.so.12", "libmpi.so.12"][..]),
            _ => return Ok(Stack { name: "MPI", program: launcher, ..Stack::default() }),
        };
        let prefix = prefix_of(&launcher).unwrap_or_default();
        let in_prefix =
            ["lib", "lib64"].iter().flat_map(|lib| libraries.iter().map(move |file| (lib, file)));
        let library =
            in_prefix.map(|(lib, file)| prefix.join(lib).join(file)).find(|it| it.exists());
        let probe = Probe::of_mpi(
            self.supervisor,
            &self.session,
            &library.unwrap_or_else(|| libraries[0].into()),
        )?;
        let mut stack = Stack {
            name,
            version: open_mpi.or(mpich).map(Into::into),
            program: launcher,
            libibverbs: probe.library("libibverbs"),
            error: probe.error(),
            ..Stack::default()
        };
        let pml = probe
            .all_after("select: component ")
            .find_map(|it| it.strip_suffix(" selected").filter(|it| !it.contains(' ')));
        let labels = ["mtl:ofi:prov: ", "mtl:ofi:provider: ", "libfabric provider: "];
        let fabric = labels.iter().find_map(|label| probe.word_after(label));
        let failed_in_ucx =
            stack.error.is_some() && probe.all_after(" UCX  ERROR ").next().is_some();
        if pml == Some("ucx") || probe.all_after("UCX netmod").next().is_some() || failed_in_ucx {
            return self.mpi_on_ucx(stack, &probe);
        }
        if let Some(fabric) = fabric.filter(|_| matches!(pml, None | Some("cm"))) {
            stack.transport = Some(format!("libfabric's {fabric}"));
            stack.uses_rdma = Some(fabric.starts_with("verbs"));
        } else if pml == Some("ob1") {
            stack.transport = Some("ob1 on shared memory and TCP".into());
            stack.uses_rdma = Some(false);
        }
        stack.configuration = Some(match open_mpi {
            Some(version) => Configuration::of_open_mpi(&prefix, version),
            None => Configuration::of_mpich(self.nics),
        });
        Ok(stack)
    }

    /// One process connects to nothing, so the transport is asked of that UCX's own tool.
    fn mpi_on_ucx(&self, stack: Stack, probe: &Probe) -> Result<Stack> {
        let prefix = probe.library("libucp").and_then(|it| prefix_of(&it)).unwrap_or_default();
        let configuration = Some(Configuration::of_ucx(&prefix, self.nics));
        let Some(tool) = executable::find(prefix.join("bin/ucx_info")) else {
            let transport = Some("UCX, whose ucx_info is not installed to tell more".into());
            return Ok(Stack { transport, configuration, ..stack });
        };
        let ucx = self.ucx(tool)?;
        Ok(Stack {
            transport: ucx.transport.map(|transport| format!("UCX's {transport}")),
            uses_rdma: ucx.uses_rdma,
            has_old_ucx: ucx.has_old_ucx,
            error: stack.error.or(ucx.error),
            configuration,
            ..stack
        })
    }

    fn ucx(&self, tool: PathBuf) -> Result<Stack> {
        let about = self.ask(&tool, &["-v"])?;
        let labels = ["Library version:", "# Version", "UCT version="];
        let version = labels.iter().find_map(|label| about.word_after(label));
        let numbers = version.map(|it| Vec::from_iter(it.split('.').map_while(|n| n.parse().ok())));
        // An endpoint for tagged messages, as if to another host.
        let probe = self.ask(&tool, &["-e", "-u", "t", "-P", "inter"])?;
        // As in "lane[0]:  2:rc_verbs/qedr0:1.0 md[2]".
        let lanes = probe.all_after("lane[").filter_map(|line| {
            Some(line.split_whitespace().nth(1)?.split_once(':')?.1.rsplit_once('.')?.0)
        });
        let lanes: Vec<_> = lanes.collect();
        let is_rdma = |lane: &&str| ["rc_", "dc_", "ud_"].iter().any(|it| lane.starts_with(it));
        let uses_rdma = (!lanes.is_empty()).then(|| lanes.iter().any(is_rdma));
        let prefix = prefix_of(&tool).unwrap_or_default();
        Ok(Stack {
            name: "UCX",
            version: version.map(Into::into),
            program: tool,
            libibverbs: probe.library("libibverbs"),
            transport: uses_rdma.map(|_| lanes.join(", ")),
            uses_rdma,
            has_old_ucx: uses_rdma == Some(false)
                && numbers.is_some_and(|it| it[..] < OLDEST_UCX[..]),
            error: probe.error(),
            configuration: Some(Configuration::of_ucx(&prefix, self.nics)),
            ..Stack::default()
        })
    }

    fn libfabric(&self, tool: PathBuf) -> Result<Stack> {
        let about = self.ask(&tool, &["--version"])?;
        // MPI asks for this kind of endpoint, and takes the first provider.
        let probe = self.ask(&tool, &["-t", "FI_EP_RDM"])?;
        let fabric = probe.word_after("provider: ");
        let domain = probe.word_after("domain: ").unwrap_or_default();
        let uses_rdma = fabric.map(|fabric| fabric.starts_with("verbs"));
        let library = probe.library("libfabric").filter(|_| uses_rdma != Some(true));
        let configuration = library.and_then(|library| Configuration::of_libfabric(&library));
        Ok(Stack {
            name: "libfabric",
            version: about.word_after("libfabric: ").map(Into::into),
            program: tool,
            libibverbs: probe.library("libibverbs"),
            transport: fabric.map(|fabric| format!("{fabric} on {domain}")),
            uses_rdma,
            error: probe.error(),
            configuration,
            ..Stack::default()
        })
    }

    /// Each libibverbs reads a configuration of its own, so only a process that has it can tell.
    /// It runs outside the session, to get the provider that a job would.
    fn provider_under(&self, libibverbs: &Path) -> Option<PathBuf> {
        let mut survey = Command::new(env::current_exe().ok()?);
        survey.args(["helper", "survey"]).stderr(Stdio::null());
        let inherited = env::var_os("LD_LIBRARY_PATH").filter(|list| !list.is_empty());
        let searched = inherited.iter().flat_map(env::split_paths);
        let searched = [libibverbs.parent()?.into()].into_iter().chain(searched);
        survey.env("LD_LIBRARY_PATH", env::join_paths(searched).ok()?);
        let nics: Vec<Nic> =
            helper::ask_within(self.supervisor, &mut survey, Some(probe::LIMIT)).ok()?;
        nics.into_iter().find_map(|nic| nic.provider)
    }
}

impl Stack {
    pub fn remedy(&self) -> String {
        // Only an old libfabric has no file.
        self.configuration.as_ref().map_or(format!("{ALLOW_VERBS}."), Configuration::remedy)
    }

    /// Its part of `doctor`'s text.
    pub fn describe(&self, out: &mut fmt::Formatter) -> fmt::Result {
        writeln!(out, "\n{self}")?;
        if let Some(library) = &self.libibverbs {
            writeln!(out, "  libibverbs {}", library.display())?;
            match &self.provider {
                Some(path) => {
                    writeln!(out, "  provider   {}, {}", Provider::of(path), path.display())
                }
                None => writeln!(out, "  provider   none"),
            }?;
        } else if self.version.is_some() {
            writeln!(out, "  libibverbs not loaded")?;
        }
        writeln!(out, "  transport  {}", self.transport.as_deref().unwrap_or("unknown"))?;
        if let Some(Configuration { file, lines, .. }) = &self.configuration {
            writeln!(out, "  lines for  {}", file.display())?;
            lines.iter().try_for_each(|line| writeln!(out, "    {line}"))?;
        }
        Ok(())
    }
}

impl Display for Stack {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let version = self.version.as_deref().unwrap_or("of an unknown kind");
        write!(out, "{} {version} ({})", self.name, self.program.display())
    }
}
