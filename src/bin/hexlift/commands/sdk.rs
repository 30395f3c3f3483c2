//! `sdk` and its subcommands.

use hexlift::{Added, Release, Result, Sdk, Session};
use serde_json::json;

use super::{Report, to_json};
use crate::{args::SdkCommand, render};

pub fn run(session: &Session, command: &SdkCommand) -> Result<Report> {
    let ready = |sdk: Sdk| {
        Ok(Report::new(
            format!("QAIRT {} is ready at {}\n", sdk.version, sdk.path.display()),
            json!({ "sdk": to_json(&sdk)? }),
        ))
    };
    match command {
        SdkCommand::Install { release } => ready(session.install_sdk(release.as_deref())?),
        SdkCommand::Add { path } => match session.add_sdk(path)? {
            Added::Sdk(sdk) => ready(sdk),
            Added::DeviceLibraries(added) => {
                let text = format!(
                    "The {} libraries of QAIRT {} are ready at {}\n",
                    added.os,
                    added.version,
                    added.path.display()
                );
                Ok(Report::new(
                    text,
                    json!({ "sdk": null, "device_libraries": to_json(&added)? }),
                ))
            }
            _ => Ok(Report::new(
                "ONNX Runtime is ready\n".to_owned(),
                json!({ "sdk": null }),
            )),
        },
        SdkCommand::Remove { release } => {
            let version = session.remove_sdk(release)?;
            Ok(Report::new(
                format!("Removed QAIRT {version}\n"),
                json!({ "removed": version }),
            ))
        }
        SdkCommand::List => {
            let sdks = session.installed_sdks()?;
            let available: Vec<_> = Release::all()
                .iter()
                .map(|release| release.version)
                .filter(|&version| sdks.iter().all(|sdk| sdk.version != version))
                .collect();
            let installed = sdks.iter().map(|sdk| {
                [
                    sdk.version.to_string(),
                    sdk.path.display().to_string(),
                    sdk.reason.map(|why| format!("in use: {why}")).unwrap_or_default(),
                ]
            });
            let others = available.iter().map(|&version| {
                let note = if version == Release::pinned().version {
                    "the default"
                } else {
                    ""
                };
                [version.to_string(), "not installed".to_owned(), note.to_owned()]
            });
            let for_devices = session.installed_device_libraries()?;
            let libraries = for_devices.iter().map(|set| {
                [
                    set.version.to_string(),
                    set.path.display().to_string(),
                    format!("for {} devices", set.os),
                ]
            });
            let json = json!({
                "sdks": to_json(&sdks)?,
                "device_libraries": to_json(&for_devices)?,
                "available": available,
                "default": Release::pinned().version,
            });
            Ok(Report::new(
                render::table("", installed.chain(others).chain(libraries)),
                json,
            ))
        }
    }
}
