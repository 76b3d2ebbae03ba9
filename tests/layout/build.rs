//! Lists everything that each `sys.rs` declares, as calls of four macros that each test defines:
//! `structure!(name, extent)`, `field!(struct, name)`, `constant!(name[, flags])` and
//! `function!(name[@ version], type, _ ..)`, with a `_` for each parameter. An item of a kind that
//! it does not know fails the build.

use std::{env, fs, path::Path};

use quote::{ToTokens, quote};
use syn::parse::{Parse, ParseStream, Parser};
use syn::{Attribute, Field, Ident, Item, LitStr, Macro, Result, ReturnType, Token, Type};

const SOURCES: [(&str, &str); 2] = [
    ("verbs.rs", "../../transports/verbs/src/ibv/sys.rs"),
    ("fabric.rs", "../../transports/fabric/src/ofi/sys.rs"),
];

/// Newer headers add fields at the ends of these, and `sys.rs` leaves room for them.
const ROOMY: [&str; 2] = ["ibv_port_attr", "fi_cq_err_entry"];

fn main() -> Result<()> {
    for (list, source) in SOURCES {
        println!("cargo::rerun-if-changed={source}");
        let path = Path::new(&env::var_os("OUT_DIR").unwrap()).join(list);
        fs::write(path, format!("{{\n{}}}", declarations(source)?)).unwrap();
    }
    Ok(())
}

fn declarations(source: &str) -> Result<String> {
    let mut calls = String::new();
    for item in syn::parse_file(&fs::read_to_string(source).expect(source))?.items {
        calls += &match &item {
            Item::Use(_) => continue,
            Item::Const(it) => constant(&it.ident.to_string()),
            Item::Struct(it) => {
                let opaque = matches!(it.fields, syn::Fields::Unnamed(_));
                structure(&it.ident, if opaque { "Opaque" } else { "Prefix" }, &it.fields)
            }
            Item::Macro(it) => match &it.ident {
                None if it.mac.path.is_ident("plain") => it.mac.parse_body_with(plain)?,
                Some(name) if name == "plain" => continue,
                Some(name) if name == "functions" => {
                    functions.parse2(it.mac.parse_body_with(only_rule)?.tokens)?
                }
                _ => unknown(source, &item),
            },
            _ => unknown(source, &item),
        };
    }
    Ok(calls)
}

fn unknown(source: &str, item: &Item) -> ! {
    panic!("build.rs has no check for this item of {source}: {}", item.to_token_stream())
}

/// Adds the type that has the constant in `rdma-sys`, if it is a flag.
fn constant(name: &str) -> String {
    let flags = [
        ("IBV_ACCESS_", "ibv_access_flags"),
        ("IBV_QP_", "ibv_qp_attr_mask"),
        ("IBV_SEND_", "ibv_send_flags"),
        ("IBV_WC_WITH_", "ibv_wc_flags"),
    ];
    match flags.iter().find(|(prefix, _)| name.starts_with(prefix)) {
        Some((_, flags)) => format!("constant!({name}, {flags});\n"),
        None => format!("constant!({name});\n"),
    }
}

/// A field whose name begins with `_` is padding, which the offsets and the size after it check.
fn structure<'a>(
    name: &Ident,
    extent: &str,
    fields: impl IntoIterator<Item = &'a Field>,
) -> String {
    let mut calls = format!("structure!({name}, {extent});\n");
    for field in fields {
        let public = matches!(field.vis, syn::Visibility::Public(_));
        match &field.ident {
            Some(field) if field.to_string().starts_with('_') => {}
            Some(field) => calls += &format!("field!({name}, {field});\n"),
            None => assert!(!public, "a field of {name} needs its C name"),
        }
    }
    calls
}

/// Parses `name { field: type, .. } ..`.
fn plain(input: ParseStream) -> Result<String> {
    let mut calls = String::new();
    while !input.is_empty() {
        input.call(Attribute::parse_outer)?;
        let (name, fields): (Ident, syn::FieldsNamed) = (input.parse()?, input.parse()?);
        let extent = if ROOMY.iter().any(|it| name == it) { "Roomy" } else { "Whole" };
        calls += &structure(&name, extent, &fields.named);
    }
    Ok(calls)
}

/// Parses `(..) => { $callback! { .. } };`, and returns the inner call.
fn only_rule(input: ParseStream) -> Result<Macro> {
    let (pattern, body);
    syn::parenthesized!(pattern in input);
    pattern.parse::<Token![$]>()?;
    pattern.call(Field::parse_named)?;
    input.parse::<Token![=>]>()?;
    syn::braced!(body in input);
    input.parse::<Option<Token![;]>>()?;
    body.parse::<Token![$]>()?;
    body.parse()
}

/// Parses `["version"] name(type, ..) -> type; ..`.
fn functions(input: ParseStream) -> Result<String> {
    let mut calls = String::new();
    while !input.is_empty() {
        let version = input.parse::<Option<LitStr>>()?.map(|it| quote!(@ #it));
        let name: Ident = input.parse()?;
        let list;
        syn::parenthesized!(list in input);
        let parameters = list.parse_terminated(Type::parse, Token![,])?;
        let result: ReturnType = input.parse()?;
        input.parse::<Token![;]>()?;
        let pointer = quote!(unsafe extern "C" fn(#parameters) #result);
        let (symbol, blanks) = (quote!(#name #version), "_ ".repeat(parameters.len()));
        calls += &format!("function!({symbol}, {pointer}, {blanks});\n");
    }
    Ok(calls)
}
