//! `cuflow open`: converts, and serves the result to a Perfetto in the user's browser.

use std::fs::File;
use std::io::{self, Read};
use std::net::Ipv4Addr;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Context, Result, anyhow, bail};
use cuflow_convert::Format;
use tiny_http::{Header, Request, Response, Server, StatusCode};

use super::options::Reading;
use super::summary::Summary;
use super::{convert, size, warnings};
use crate::terminal;

const PUBLIC_UI: &str = "https://ui.perfetto.dev";

/// Show traces in Perfetto. They go to your browser and nowhere else
#[derive(clap::Args)]
#[command(after_help = "Examples:
  cuflow open run
  cuflow open run --from 60s --to 62s --rank 0,1
  cuflow open profile.sqlite --port 8123")]
pub struct Args {
    /// The Perfetto to show them in
    #[arg(long, value_name = "URL", default_value = PUBLIC_UI, value_parser = parse_ui)]
    ui: String,

    /// The port to serve on, at 127.0.0.1 [default: any free one]
    #[arg(long)]
    port: Option<u16>,

    /// Only print the address
    #[arg(long)]
    no_browser: bool,

    /// Open a trace that seems too big for a browser
    #[arg(long)]
    force: bool,

    #[command(flatten)]
    reading: Reading,
}

impl Args {
    /// As `cuflow open INPUT...` with no option.
    pub fn of(inputs: &[PathBuf]) -> Self {
        Self { ui: PUBLIC_UI.into(), port: None, no_browser: false, force: false, reading: Reading::of(inputs) }
    }
}

fn parse_ui(text: &str) -> Result<String, &'static str> {
    let is_web = ["http://", "https://"].iter().any(|scheme| text.len() > scheme.len() && text.starts_with(scheme));
    if is_web { Ok(text.into()) } else { Err("expected an address that starts with http:// or https://") }
}

/// Serves until interrupted.
pub fn run(args: &Args) -> Result<ExitCode> {
    let wanted = (Ipv4Addr::LOCALHOST, args.port.unwrap_or(0));
    let listener = std::net::TcpListener::bind(wanted).with_context(|| format!("cannot use port {}", wanted.1))?;
    let port = listener.local_addr()?.port();
    let site = Site::new(args)?;
    let server = Server::from_listener(listener, None).map_err(|error| anyhow!(error))?;

    let address = format!("http://127.0.0.1:{port}{}", site.root);
    terminal::print(&address)?;
    terminal::say(format_args!(
        "Serving until Ctrl-C. Over SSH, first run this on your own machine: ssh -N -L {port}:127.0.0.1:{port} {}",
        ssh_destination()
    ));
    // With no display, the system would start a browser inside this terminal.
    let has_display = ["DISPLAY", "WAYLAND_DISPLAY", "BROWSER"].iter().any(|name| std::env::var_os(name).is_some());
    if !args.no_browser
        && (has_display || cfg!(target_os = "macos"))
        && let Err(error) = open::that_detached(&address)
    {
        terminal::warn(format_args!("could not start a browser ({error}); open the address yourself"));
    }
    std::thread::scope(|scope| {
        for request in server.incoming_requests() {
            // A tab that is closed halfway is no failure of ours.
            scope.spawn(|| _ = site.answer(request));
        }
    });
    bail!("the server stopped")
}

fn ssh_destination() -> String {
    let connection = std::env::var("SSH_CONNECTION").unwrap_or_default();
    let host = connection.split(' ').nth(2).unwrap_or("THIS-HOST");
    std::env::var("USER").map_or(host.into(), |user| format!("{user}@{host}"))
}

struct Site {
    /// Random, so that other users of the machine and other pages in the browser cannot ask for the trace.
    root: String,
    settings: String,
    trace: File,
    trace_bytes: u64,
}

impl Site {
    fn new(args: &Args) -> Result<Self> {
        let opened = args.reading.open_latest()?;
        let view = convert::select_for_timeline(&opened, &args.reading)?;
        let conversion = convert::plan_conversion(&opened, &view);
        if let Some(too_big) = size::too_big(&view, &conversion, Format::Perfetto).filter(|_| !args.force) {
            bail!(
                "{}.\nThe trace lasts {}. Choose a window such as {}, or a --range or --rank. To try anyway, add --force.",
                too_big.complaint,
                terminal::duration(opened.timeline.span().end),
                too_big.window
            );
        }
        let cannot_write = || format!("cannot write a temporary file in {}", std::env::temp_dir().display());
        let mut trace = tempfile::tempfile().with_context(cannot_write)?;
        let written = convert::export(&conversion, Format::Perfetto, &mut trace).with_context(cannot_write)?;
        warnings::warn_of_loss(Summary::with_hang(&opened, &view), written.events);

        let title = args.reading.inputs.first().and_then(|path| path.file_name());
        let title = title.map_or("trace".into(), |name| name.to_string_lossy());
        let settings = serde_json::json!({"ui": args.ui, "title": title, "fileName": format!("{title}.pftrace")});
        let random = || getrandom::u64().map_err(|error| anyhow!("no random numbers: {error}"));
        let root = format!("/{:016x}{:016x}/", random()?, random()?);
        Ok(Self { root, settings: settings.to_string(), trace, trace_bytes: written.bytes })
    }

    fn answer(&self, request: Request) -> io::Result<()> {
        let mut hosts = request.headers().iter().filter(|header| header.field.equiv("Host"));
        if !hosts.next().is_some_and(|host| is_loopback(host.value.as_str())) || hosts.next().is_some() {
            let reason = "cuflow answers only at 127.0.0.1 or localhost. From another machine, use an SSH tunnel.\n";
            return request.respond(Response::from_string(reason).with_status_code(403));
        }
        let (mut page, mut settings) = (cuflow_viewer_assets::OPEN_PAGE.as_bytes(), self.settings.as_bytes());
        let mut trace = ReadAt { file: &self.trace, offset: 0 };
        let (kind, length, body): (_, _, &mut dyn Read) = match request.url().strip_prefix(&self.root) {
            Some("") => ("text/html; charset=utf-8", page.len(), &mut page),
            Some("settings") => ("application/json", settings.len(), &mut settings),
            Some("trace") => ("application/octet-stream", self.trace_bytes as usize, &mut trace),
            _ => return request.respond(Response::empty(404)),
        };
        let headers = [("Content-Type", kind), ("Cache-Control", "no-store"), ("Referrer-Policy", "no-referrer")];
        let headers = headers.map(|(name, value)| Header::from_bytes(name, value).expect("the headers are ASCII"));
        request.respond(Response::new(StatusCode(200), headers.into(), body, Some(length), None))
    }
}

/// A web page can point its own name at 127.0.0.1, and its requests then carry that name. The port may be any, since
/// a tunnel's own end is what the browser names.
fn is_loopback(host: &str) -> bool {
    let name = host.rsplit_once(':').filter(|(_, port)| port.parse::<u16>().is_ok()).map_or(host, |(name, _)| name);
    name.eq_ignore_ascii_case("localhost") || name == "[::1]" || name.parse().is_ok_and(|ip: Ipv4Addr| ip.is_loopback())
}

/// Reads with an offset of its own, so that several tabs can load at once.
struct ReadAt<'a> {
    file: &'a File,
    offset: u64,
}

impl Read for ReadAt<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.file.read_at(buffer, self.offset).inspect(|&count| self.offset += count as u64)
    }
}
